"""A Gaussian linear model by maximum likelihood, where some outcomes are only lower bounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import optimize

from difftumor.core.noise import Censored, Normal

_SUBJECTS_PER_TERM = 10
_MIN_SD = 1e-6  # relative to the outcome's


class Glm(NamedTuple):
    """The intercept, then a coefficient for each of `columns`."""

    columns: list[int]
    coefficients: np.ndarray
    sd: float
    log_likelihood: float

    def predict(self, predictors: np.ndarray) -> np.ndarray:
        return self.coefficients[0] + predictors[:, self.columns] @ self.coefficients[1:]


def compute_log_likelihood(
    z: np.ndarray, sd: np.ndarray | float, censored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log likelihood of outcomes `z` SDs above their mean, and its gradient in −z."""
    size = max(2 ** z.size.bit_length(), 256)  # few shapes compile few programs
    padded = (np.resize(np.broadcast_to(x, z.shape), size) for x in (-z, censored))
    values, gradient = (np.asarray(x)[: z.size].reshape(z.shape) for x in _evaluate(*padded))
    return values - ~censored * np.log(sd), gradient


@jax.jit
@jax.vmap
@jax.value_and_grad
def _evaluate(mean: Array, censored: Array) -> Array:
    noise = Censored(Normal(sd=1.0), upper=jnp.where(censored, 0.0, jnp.inf))
    return jnp.asarray(noise({}, mean).log_prob(0.0))


def fit_glm(
    predictors: np.ndarray, outcome: np.ndarray, censored: np.ndarray, columns: list[int]
) -> Glm:
    """Regress `outcome` on some `columns` of standardised `predictors`."""
    design = np.column_stack([np.ones(len(outcome)), predictors[:, columns]])
    unit = outcome.std() or 1.0

    def compute_loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        sd = np.exp(position[-1])
        z = (outcome / unit - design @ position[:-1]) / sd
        values, residuals = compute_log_likelihood(z, sd * unit, censored)
        return -values.sum(), np.append(-residuals @ design / sd, np.sum(~censored) - residuals @ z)

    initial = np.linalg.lstsq(design, outcome / unit)[0]
    position = np.append(initial, np.log(max(np.std(outcome / unit - design @ initial), _MIN_SD)))
    if censored.any():
        position = optimize.minimize(compute_loss, position, jac=True, method="BFGS").x
    sd = float(unit * np.exp(position[-1]))
    return Glm(columns, unit * position[:-1], sd, -compute_loss(position)[0])


def select_forward(
    predictors: np.ndarray, outcome: np.ndarray, censored: np.ndarray, columns: list[int]
) -> Glm:
    """Add to `columns`, one by one, while the extended BIC (Chen and Chen, 2008) falls."""
    fit = fit_glm(predictors, outcome, censored, columns)
    penalty = np.log(len(outcome)) + np.log(predictors.shape[1])
    for _ in range(np.sum(~censored) // _SUBJECTS_PER_TERM):
        design = np.column_stack([np.ones(len(outcome)), predictors[:, fit.columns]])
        orthogonal = predictors - design @ np.linalg.lstsq(design, predictors)[0]
        z = (outcome - fit.predict(predictors)) / fit.sd
        scores = abs(compute_log_likelihood(z, fit.sd, censored)[1] @ orthogonal)
        best = int(np.argmax(scores / (np.linalg.norm(orthogonal, axis=0) + 1e-6)))
        larger = fit_glm(predictors, outcome, censored, [*fit.columns, best])
        if not 2 * (larger.log_likelihood - fit.log_likelihood) > penalty:
            break
        fit = larger
    return fit
