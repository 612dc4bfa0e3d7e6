"""Quantises and prunes stored parameters, so shared weights stay shared.

A compressed tensor NAME is stored as NAME:values, with NAME:mask (a bit per element) if it is
pruned and NAME:scales (one per block of kept values) if it is quantised.
"""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from ..models import Tensor

BLOCK = 64  # Values that share one quantisation scale.
LEVELS = {"int8": 127, "int4": 7}
Arrays = dict[str, np.ndarray]


def is_compressible(tensor: Tensor) -> bool:
    """Norms, biases and the poles of state-space mixers are small and sensitive."""
    return tensor.role in ("matrix", "factor", "generator", "map", "table")


def _quantise(values: np.ndarray, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Symmetric absmax quantisation by block. Returns the levels, and each block's scale."""
    blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    scales = np.abs(blocks).max(1, keepdims=True) / LEVELS[kind]
    levels = np.rint(blocks / np.where(scales > 0, scales, 1)).astype(np.int8).ravel()
    if kind == "int4":
        nibbles = (levels + 8).astype(np.uint8)
        levels = nibbles[0::2] | nibbles[1::2] << 4
    return levels, scales.ravel()


def _dequantise(levels: np.ndarray, scales: np.ndarray) -> np.ndarray:
    if levels.dtype == np.uint8:  # int4: two values to a byte.
        levels = np.stack([levels & 15, levels >> 4], 1).astype(np.int8) - 8
    return (levels.reshape(-1, BLOCK) * scales[:, None]).ravel()


def _magnitude_mask(values: np.ndarray, prune: float) -> np.ndarray:
    """False for the fraction `prune` of the values that are smallest in magnitude."""
    smallest_first = np.argsort(np.abs(values), kind="stable")
    mask = np.ones(len(values), bool)
    mask[smallest_first[: round(prune * len(values))]] = False
    return mask


def pack(
    params: Mapping[str, np.ndarray], tensors: dict[str, Tensor], quantize: str | None, prune: float
) -> Arrays:
    """Prunes each weight matrix except the token tables by magnitude, then quantises the rest."""
    stored = {}
    for name, value in params.items():
        pruned = prune > 0 and tensors[name].role != "table"
        if not (is_compressible(tensors[name]) and (quantize or pruned)):
            stored[name] = value
            continue
        values = value.ravel()
        if pruned:
            mask = _magnitude_mask(values, prune)
            stored[f"{name}:mask"] = np.packbits(mask)
            values = values[mask]
        if quantize:
            values, stored[f"{name}:scales"] = _quantise(values, quantize)
        stored[f"{name}:values"] = values
    return stored


def stored_bytes(tensors: dict[str, Tensor], quantize: str | None) -> int:
    """The size of the weights' file in an export with no pruning. It depends on no value."""
    zeros = {name: np.zeros(tensor.shape, np.float32) for name, tensor in tensors.items()}
    return len(safetensors.numpy.save(pack(zeros, tensors, quantize, prune=0)))


def unpack(stored: Arrays, tensors: dict[str, Tensor]) -> Arrays:
    """The dense parameters that `pack` stored, with zeros where it pruned."""
    params = {}
    for name, tensor in tensors.items():
        if name in stored:
            params[name] = stored[name].reshape(tensor.shape)
            continue
        values = stored[f"{name}:values"]
        mask = np.ones(tensor.size, bool)
        if f"{name}:scales" in stored:
            values = _dequantise(values, stored[f"{name}:scales"])
        if f"{name}:mask" in stored:
            mask = np.unpackbits(stored[f"{name}:mask"], count=tensor.size).astype(bool)
        flat = np.zeros(tensor.size, np.float32)
        flat[mask] = values[: mask.sum()]
        params[name] = flat.reshape(tensor.shape)
    return params
