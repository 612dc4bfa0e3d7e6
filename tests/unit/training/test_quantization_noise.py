"""Quantisation noise, against the errors of an export's own rounding in NumPy."""

import jax
import numpy as np
import pytest
from scipy import stats

from tidxflow.inference.compression import pack, unpack
from tidxflow.models import Tensor
from tidxflow.training.quantization_noise import with_quantization_noise

TENSORS = {
    "first": Tensor((51, 200), role="matrix"),  # Its last block is not full.
    "second": Tensor((51, 200), role="matrix"),
    "norm": Tensor((200,)),
}


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_noise_is_distributed_as_the_rounding_error(kind):
    rng = np.random.default_rng(0)
    # Rows of very different sizes, so that one step for the whole matrix would not pass.
    matrix = (rng.normal(size=(51, 200)) * np.geomspace(1e-3, 1, 51)[:, None]).astype("f4")
    params = {"first": matrix, "second": matrix, "norm": np.ones(200, "f4")}
    rounded = unpack(pack(params, TENSORS, kind, prune=0), TENSORS)

    add_noise = jax.jit(lambda key: with_quantization_noise(params, TENSORS, kind, key))
    noisy = jax.device_get(add_noise(jax.random.key(0)))

    error = rounded["first"] - matrix
    noise = noisy["first"] - matrix
    np.testing.assert_allclose(noise.std(1), error.std(1), rtol=0.25)
    row_sizes = error.std(1, keepdims=True)
    assert stats.ks_2samp((noise / row_sizes).ravel(), (error / row_sizes).ravel()).statistic < 0.03
    assert abs(np.corrcoef(noise[-1], (noisy["second"] - matrix)[-1])[0, 1]) < 0.3
    assert (noisy["norm"] == 1).all()
