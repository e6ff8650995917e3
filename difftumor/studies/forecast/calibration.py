"""Fitting one glioma model to the voxels of a series."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import LogNormal, Normal
from scipy import ndimage

from difftumor.core.fit import Fit
from difftumor.core.model import Parameter, Params, quantiles
from difftumor.core.problem import Problem
from difftumor.equations.solvers.grid import Grid
from difftumor.methods.newton import find_nearest_mode, newton_laplace
from difftumor.models.glioma import Glioma
from difftumor.models.image_series import (
    PER_INTERVAL,
    Detection,
    ImageSeries,
    IntervalGlioma,
    Intervals,
)
from difftumor.studies.forecast.series import Series

_PACE_SD = 0.7  # wide: how much the pace varies is estimated afterwards
_STRETCH_SD = 0.15
_MAX_ROUNDS = 6
_ROUGH = 0.3  # of log density, left to gain while the weights are not yet known
_REWEIGH = 2.0
_MAX_STEPS = 512  # in one interval; the search for the mode rejects faster growth at once
# The relative error of D, per share of the plateau that is noise or hidden; from simulated visits.
_NOISE_ERROR, _MARGIN_ERROR = 1.2, 0.2
_BLOCK_WIDTHS = (3, 5, 9, 15, 25)


@dataclass(frozen=True)
class Calibration:
    """A fit to the voxels of a series.

    Attributes:
        correlated: The voxels that are worth one, for detection and for densities.
        fitted_sizes: Of each visit but the first.
    """

    series: Series
    fit: Fit
    correlated: np.ndarray
    fitted_sizes: np.ndarray

    @property
    def model(self) -> ImageSeries:
        return self.fit.problem.model  # pyright: ignore[reportReturnType]

    @property
    def log_rates(self) -> np.ndarray:
        """Draws of the logarithm of the growth rate in each interval."""
        samples = self.fit.samples
        paces = samples["pace"][:, : len(self.fitted_sizes)]
        return np.log(samples["growth_rate"])[:, None] + paces

    def reported_draws(self, seed: int) -> dict[str, np.ndarray]:
        """With the rates averaged over the days observed, and systematic errors among the draws."""
        series, rng = self.series, np.random.default_rng(seed)
        left_out = (*PER_INTERVAL, "capacity") if series.masks else PER_INTERVAL
        draws = {name: x for name, x in self.fit.samples.items() if name not in left_out}
        mean_rate = np.average(np.exp(self.log_rates), axis=1, weights=np.diff(series.days))
        # A coarse grid misjudges the front's width but not its speed, which moves both rates.
        coarseness = (max(series.spacing) / np.median(draws["front_width"])) ** 2
        grid = rng.lognormal(0, min(coarseness / 24, 0.5), len(mean_rate))
        # The fit takes each start as exact, and mistakes its errors for diffusion and growth.
        doubt = np.hypot(_NOISE_ERROR * series.grain, _MARGIN_ERROR * series.edge) / series.plateau
        start = rng.lognormal(0, doubt * series.graded, len(mean_rate))
        draws["growth_rate"] = mean_rate / grid * start ** (1 / 3)
        draws["front_width"] = draws["front_width"] * grid * start ** (1 / 3)
        return self.model.rates(draws, 1.0) | draws


def calibrate(
    series: Series, code: str, reach: float, seed: int, correlated: np.ndarray | None = None
) -> Calibration:
    """Fit a model, on the voxels within `reach` mm of the tumor.

    Unless it is given, the correlation of the residuals is estimated in turn with the fit.
    """
    glioma, count = IntervalGlioma(code, max_steps=_MAX_STEPS), len(series.days) - 1
    padding = 0 if series.brain.ndim == 3 else -count % 4  # few shapes, where solves are cheap
    window = series.window(reach)
    starts, durations = [*range(count), *[0] * padding], [*np.diff(series.days), *[0] * padding]
    design = series.intervals(window, starts, durations, glioma.mechanical)
    observed = _observed(series, window, design)
    model = ImageSeries(glioma, _parameters(series, glioma, len(starts)), series.graded)
    voxels = np.full(2, 2.0 ** len(series.spacing)) if correlated is None else correlated
    params = _medians({**model.parameters, **_detection(series, voxels).parameters})
    hessian = None
    for _ in range(_MAX_ROUNDS):
        problem = Problem(model, design, observed, _detection(series, voxels))
        params, hessian, near = find_nearest_mode(problem, params, _ROUGH, hessian)
        before = voxels
        if near and correlated is None:
            voxels, _ = _residual_summary(problem, params, count)
        # Weights that were far off can leave a misfit that passes for correlation.
        if near and np.all(voxels < _REWEIGH * before):
            break
    problem = Problem(model, design, observed, _detection(series, voxels))
    fit = newton_laplace(problem, params, hessian=hessian, seed=seed)
    _, sizes = _residual_summary(problem, fit.estimate, count)
    return Calibration(series, fit, voxels, sizes * series.voxel_size)


def _observed(series: Series, window: tuple[slice, ...], design: Intervals) -> np.ndarray:
    grid, observed = design.scenario.grid, np.full(design.densities.shape, np.nan)
    for row, image in enumerate(series.images[1:]):
        observed[row] = np.where(grid.inside > 0, grid.to_field(image[window]), np.nan)
    return observed


def _around(median: Any, log_sd: float) -> LogNormal:
    return LogNormal(jnp.log(jnp.asarray(median, float)), jnp.asarray(log_sd))


def _parameters(series: Series, glioma: Glioma, rows: int) -> dict[str, Parameter]:
    """Wide priors on the scales of the images, so that they suit a rat and a patient alike."""
    radii, voxel = series.radii, series.voxel_size ** (1 / len(series.spacing))
    width = max(voxel, radii.mean() / 8)
    speed = max(radii[-1] - radii[0], voxel / 4) / (series.days[-1] - series.days[0])
    own = {
        "growth_rate": Parameter(_around(speed / (2 * width), 1.2), "1/day"),
        "front_width": Parameter(_around(width, 0.7), "mm"),
        "pace": Parameter(Normal(jnp.zeros(rows), _PACE_SD)),
        "capacity": Parameter(_around(series.plateau, 0.01 if series.masks else 0.4)),
        "margin": Parameter(_around(1.0, 0.3) if series.graded else _around(2.0, 0.5)),
    }
    if series.graded:
        own["margin_level"] = Parameter(_around(1.0, 0.2))
        own["stretch"] = Parameter(Normal(jnp.zeros(rows), _STRETCH_SD))
    replaced = "growth_rate", "diffusivity", "mobility"
    return own | {name: p for name, p in glioma.parameters.items() if name not in replaced}


def _detection(series: Series, correlated: np.ndarray) -> Detection:
    sd = None if series.masks else _around(series.shown.max() / 12, 1.0)
    edge, voxels = jnp.asarray(series.edge, float), jnp.asarray(correlated, float)
    if not series.graded:
        return Detection(_around(2.0, 1.0), sd=sd, edge=edge, correlated=voxels)
    threshold = _around(series.edge, 0.2)
    return Detection(_around(5.0, 1.0), threshold, sd, _around(2.0, 1.0), edge, voxels)


def _medians(parameters: dict[str, Parameter]) -> Params:
    return {name: quantiles(p.prior, np.array([0.5]))[0] for name, p in parameters.items()}


@eqx.filter_jit
def _fitted(problem: Problem, params: Params) -> tuple[Array, Array]:
    voxels: Any = problem.measurement(params)
    chance = jax.nn.sigmoid(voxels.log_odds) * problem.design.scenario.grid.inside
    return chance, voxels.shown_mean


def _residual_summary(
    problem: Problem, params: Params, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """How many voxels are worth one, and how many are expected to be detected at each visit."""
    chance, shown = (np.nan_to_num(part[:count]) for part in _fitted(problem, params))
    observed, grid = np.nan_to_num(problem.observed[:count]), problem.design.scenario.grid
    seen = observed > 0
    misfit = seen * (observed - shown) * (problem.noise.sd is not None)  # pyright: ignore[reportAttributeAccessIssue]
    return np.array([correlated_voxels(r, grid) for r in (seen - chance, misfit)]), chance.sum(1)


def correlated_voxels(residuals: np.ndarray, grid: Grid) -> float:
    """The most that the variance of a block's sum exceeds that of independent voxels."""
    images, total = residuals.reshape(-1, *grid.shape), np.sum(residuals**2)
    ratios = [1.0]
    for width in _BLOCK_WIDTHS if total else ():
        means = ndimage.uniform_filter(images, width, mode="wrap", axes=range(1, images.ndim))
        ratios.append(np.sum(means**2) * width**grid.ndim / total)
    return float(max(ratios))
