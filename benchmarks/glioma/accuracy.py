"""Accuracy of the solver.

All 13 models on the calibration stage of rat09. Areas on three days, for 32 draws from the prior,
against steps 8 times finer. Gradients of the last area in unit-cube coordinates, at two draws,
against central differences in float64.
"""

import jax
import numpy as np

from benchmarks.glioma import rat
from benchmarks.harness import Row
from difftumor import batch_map
from difftumor.models.glioma import GLIOMA_MODELS


def last_area(shares, problem):
    params = {name: problem.priors[name].icdf(shares[i]) for i, name in enumerate(problem.names)}
    return problem.predict(params)[-1]


def gradient_error(problem):
    size = problem.dimension
    points = np.random.default_rng(0).uniform(0.02, 0.98, (2, 1, size))
    steps = 1e-5 * np.eye(size)
    moved = np.concatenate([points, points + steps, points - steps], 1).reshape(-1, size)
    areas, gradients = batch_map(jax.value_and_grad(last_area), moved, problem, chunk=1)
    areas, gradients = areas.reshape(2, -1), gradients[:: 2 * size + 1]
    differences = (areas[:, 1 : size + 1] - areas[:, size + 1 :]) / 2e-5
    return max(np.linalg.norm(gradients - differences, axis=1) / np.linalg.norm(gradients, axis=1))


def run():
    stage, areas, gradients = rat.calibration(), {}, {}
    for code in GLIOMA_MODELS:
        problem = rat.problem(code, stage)
        draws = rat.prior_draws(problem, 32)
        fine = batch_map(rat.problem(code, stage, refine=8).predict, draws)
        areas[code] = abs(batch_map(problem.predict, draws) / fine - 1).max()
        gradients[code] = gradient_error(problem)
    worst = max(areas, key=areas.get)
    yield Row("worst error in area", f"{np.max([*areas.values()]):.2%} ({worst})", "0.5%")
    worst = max(gradients, key=gradients.get)
    error = np.max([*gradients.values()])
    yield Row("worst error in a gradient, over its norm", f"{error:.0e} ({worst})", "1e-5")
