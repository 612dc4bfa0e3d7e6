"""What each loop of the core adds."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..aliases import JsonObject, Tree
from ..config import ModelConfig, at_loops, build_model
from ..data import Batch, Tokenizer
from ..errors import UserError
from ..inference.loss import target_log_probs, teacher_divergence
from ..models import Context, LanguageModel, parameters, with_parameters

SETTLED = 0.01
_MOST_COUNTS = 8


class Looping:
    def __init__(self, config: ModelConfig, model: LanguageModel) -> None:
        self.config, self.model = config, model

    def _run(
        self, function: Callable[[LanguageModel], Tree], model: LanguageModel | None = None
    ) -> Tree:
        compiled = jax.jit(lambda params: function(with_parameters(model or self.model, params)))
        return jax.device_get(compiled(parameters(self.model)))

    def loss(self, batch: Batch) -> JsonObject:
        def of_features(model: LanguageModel, features: jax.Array) -> jax.Array:
            log_probs = target_log_probs(features, model.output_table, batch.targets)[0]
            return -log_probs.mean(where=batch.scored)

        def stopped(model: LanguageModel) -> jax.Array:
            features = model.by_loop(batch.inputs, Context())[1]
            return jax.lax.map(lambda own: of_features(model, own), features)

        own, run = self.config.loops, {}
        counts = np.geomspace(1, 2 * own, _MOST_COUNTS).round().astype(int).tolist()
        with contextlib.suppress(UserError):  # It has weights for its own number alone.
            for loops in sorted({*counts, own}):
                model = build_model(at_loops(self.config, loops), self.model.vocab_size)
                run[loops] = self._run(lambda m: of_features(m, m.features(batch.inputs)), model)
        return {"stopped": self._run(stopped), "loops": list(run), "run": list(run.values())}

    @staticmethod
    def _moves(model: LanguageModel, features: jax.Array) -> jax.Array:
        """KL(the last loop's prediction ‖ this one's), from the second loop on."""
        table = model.output_table
        return jax.lax.map(
            lambda pair: teacher_divergence((pair[0], table), (pair[1], table)),
            (features[:-1], features[1:]),
        )

    def convergence(self, tokens: np.ndarray) -> JsonObject:
        def measure(model: LanguageModel) -> JsonObject:
            states, features = model.by_loop(tokens, Context())
            change, size = (
                jnp.linalg.norm(x, axis=-1) for x in (jnp.diff(states, axis=0), states[1:])
            )
            return {
                "state": (change / size).mean((1, 2)),
                "prediction": self._moves(model, features).mean((1, 2)),
            }

        return self._run(measure)

    def predictions(self, tokens: np.ndarray, tokenizer: Tokenizer) -> JsonObject:
        def likeliest(model: LanguageModel) -> Tree:
            logits = model.logits(model.by_loop(tokens[None], Context())[1][:, 0])
            return logits.argmax(-1), jax.nn.softmax(logits).max(-1)

        ids, chances = self._run(likeliest)
        outputs = [[tokenizer.decode([token]) for token in row] for row in ids.tolist()]
        return {"outputs": outputs, "probability": chances}

    def loops_by_token(self, tokens: np.ndarray) -> JsonObject:
        moves = self._run(lambda m: self._moves(m, m.by_loop(tokens[None], Context())[1]))[:, 0]
        settled = moves < SETTLED
        return {"loops": np.where(settled.any(0), settled.argmax(0) + 2, self.config.loops)}
