"""Fits loss = E + A (N_once + r^φ N_looped)^-α + B D^-β, for r loops and D tokens.

The form is that of Schwethelm et al. (2026, arXiv 2604.21106). With φ = 1 a loop is worth an
unshared copy of the core, and with φ = 0 nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

from ..aliases import JsonObject

RESAMPLES = 500
# Each exponent's first guess and bounds.
_EXPONENTS = {"alpha": (0.3, 0.01, 3.0), "beta": (0.3, 0.01, 3.0), "phi": (0.5, -1.0, 2.0)}


class Sizes(NamedTuple):
    """One entry for each variant."""

    once: np.ndarray
    looped: np.ndarray
    loops: np.ndarray
    tokens: np.ndarray

    def effective(self, phi: float) -> np.ndarray:
        return self.once + self.loops**phi * self.looped


@dataclass(frozen=True)
class Law:
    exponents: dict[str, float]  # Without those that the sizes cannot show.
    weights: np.ndarray  # E, A and, with beta, B.

    def __call__(self, sizes: Sizes) -> np.ndarray:
        return _terms(sizes, self.exponents) @ self.weights

    @property
    def constants(self) -> dict[str, float]:
        return dict(zip("EAB", self.weights.tolist(), strict=False)) | self.exponents


def _terms(sizes: Sizes, exponents: dict[str, float]) -> np.ndarray:
    size = sizes.effective(exponents.get("phi", 0.0)) ** -exponents["alpha"]
    data = [sizes.tokens ** -exponents["beta"]] if "beta" in exponents else []
    return np.stack([np.ones_like(size), size, *data], 1)


def _fit(sizes: Sizes, losses: np.ndarray, start: dict[str, float]) -> Law:
    """Least squares. Given the exponents, the rest is linear, and may not be negative."""

    def law(values: np.ndarray) -> Law:
        exponents = dict(zip(start, values.tolist(), strict=True))
        terms = _terms(sizes, exponents)
        return Law(exponents, optimize.nnls(terms / terms.max(0), losses)[0] / terms.max(0))

    _, low, high = zip(*(_EXPONENTS[name] for name in start), strict=True)
    found = optimize.least_squares(
        lambda x: law(x)(sizes) - losses, list(start.values()), bounds=(low, high), gtol=1e-12
    )
    return law(found.x)


def _sizes(variants: list[JsonObject]) -> Sizes:
    return Sizes(*(np.array([v["fit"][key] for v in variants], float) for key in Sizes._fields))


def _exponents(sizes: Sizes) -> list[str]:
    """Those that the variants can show."""
    shares = np.c_[sizes.loops, sizes.looped / (sizes.once + sizes.looped)]
    shares[(sizes.loops == 1) | (sizes.looped == 0)] = 1
    varies = {"beta": np.ptp(sizes.tokens) > 0, "phi": np.ptp(shares, 0).max() > 0.01}
    return ["alpha", *(name for name in varies if varies[name])]


def fit(variants: list[JsonObject]) -> JsonObject | None:
    """Intervals come from resampling the residuals of the variants' means.

    They so hold the law's misfit as well as the seeds' noise. Residuals are smaller than errors,
    and few, so they are scaled up as for a t-interval.
    """
    variants = [v for v in variants if v["fit"] and v["n"]]
    used = np.array([not v["fit"]["held_out"] for v in variants], bool)
    if not used.any():
        return None
    everything, means = _sizes(variants), np.array([v["mean"] for v in variants])
    sizes, losses = Sizes(*(x[used] for x in everything)), means[used]
    names = _exponents(sizes)
    free = len(losses) - (len(names) + 2 + ("beta" in names))
    if free < 1:
        return {"note": f"The fit needs {1 - free} more of its variants."}
    if len(set(sizes.effective(0.5))) < 3 or len(set(sizes.tokens)) == 2:
        return {"note": "The fit needs three sizes, and one number of tokens or at least three."}
    law = _fit(sizes, losses, {name: _EXPONENTS[name][0] for name in names})
    widen = np.sqrt(len(losses) / free) * stats.t.ppf(0.975, free) / stats.norm.ppf(0.975)
    errors, rng = (losses - law(sizes)) * widen, np.random.default_rng(0)

    def draw(count: int) -> np.ndarray:
        return rng.choice(errors, count) * rng.choice((-1, 1), count)

    laws = [_fit(sizes, law(sizes) + draw(len(losses)), law.exponents) for _ in range(RESAMPLES)]

    def estimate(value: float, draws: list[float]) -> JsonObject:
        return {"value": float(value), "ci95": np.percentile(draws, (2.5, 97.5)).tolist()}

    constants = {
        name: estimate(value, [other.constants[name] for other in laws])
        for name, value in law.constants.items()
    }
    outcomes = np.array([other(everything) + draw(len(variants)) for other in laws])
    phi = law.exponents.get("phi", 0.0)
    points = [
        {"variant": v["variant"], "held_out": v["fit"]["held_out"], "mean": v["mean"]}
        | {"effective_parameters": float(size), "predicted": estimate(predicted, own.tolist())}
        for v, size, predicted, own in zip(
            variants, everything.effective(phi), law(everything), outcomes.T, strict=True
        )
    ]
    worth = [
        {"loops": int(r)} | estimate(r**phi, [r ** other.exponents["phi"] for other in laws])
        for r in np.unique(sizes.loops[sizes.loops > 1])
        if "phi" in names
    ]
    return {"constants": constants, "points": points, "worth": worth}
