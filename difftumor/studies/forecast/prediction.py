"""From calibrated models to a probability map and draws of the size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import biject_to
from scipy import special

from difftumor import progress
from difftumor.core.batching import batch_map
from difftumor.core.model import Params
from difftumor.methods.particles import positions_of
from difftumor.models.image_series import (
    PER_INTERVAL,
    Detection,
    ImageSeries,
    IntervalGlioma,
    Intervals,
)
from difftumor.studies.forecast import pace
from difftumor.studies.forecast.calibration import Calibration, calibrate
from difftumor.studies.forecast.series import Series

_DRAWS = 40_000
_NODES = 16  # solves across the range of ∫k dt
_TAIL = 0.002  # of that range, at each end, which is held at the last node
_NUDGE = 0.1  # standard deviations, for the slope of the size
_NEGLIGIBLE = 1e-3  # plausibility


@dataclass(frozen=True)
class Ensemble:
    """The models as fitted to one series, with the pace ahead and the plausibility of each."""

    calibrations: list[Calibration]
    outlooks: list[pace.Outlook]
    plausibilities: np.ndarray

    @property
    def series(self) -> Series:
        return self.calibrations[0].series

    @property
    def failures(self) -> list[str]:
        return [
            f"{each.model.name}, fitted up to day {self.series.days[-1]:g}: {failure}"
            for each in self.calibrations
            for failure in each.fit.failures
        ]


class Forecast(NamedTuple):
    """Each voxel's probability of showing tumor on a day, and draws of the size."""

    day: float
    ensemble: Ensemble
    probability: np.ndarray
    sizes: np.ndarray


def fit_ensemble(series: Series, codes: Sequence[str], seed: int) -> Ensemble:
    # Evidences compare only on the same voxels, weighted alike.
    whole_brain = any(IntervalGlioma(code).mechanical for code in codes)
    reach, calibrations = np.inf if whole_brain else _hidden_reach(series), []
    for code in codes:
        progress.status(f"Fitting {code} to the visits up to day {series.days[-1]:g}")
        correlated = calibrations[0].correlated if calibrations else None
        calibrations.append(calibrate(series, code, reach, seed, correlated))
    outlooks = [_outlook(each, np.random.default_rng(seed)) for each in calibrations]
    evidence = [-1e30 if (e := each.fit.log_evidence) is None else e for each in calibrations]
    return Ensemble(calibrations, outlooks, special.softmax(evidence))


def predict(ensemble: Ensemble, day: float, seed: int) -> Forecast:
    """The average of the models' forecasts, by plausibility."""
    progress.status(f"Forecasting day {day:g}")
    rng, probability, sizes = np.random.default_rng([seed, 1]), 0, []
    weights = np.where(ensemble.plausibilities > _NEGLIGIBLE, ensemble.plausibilities, 0)
    weights /= weights.sum()
    for i in weights.nonzero()[0]:
        image, draws = _predict(ensemble.calibrations[i], ensemble.outlooks[i], day, rng)
        probability += weights[i] * image
        sizes.append(draws[: round(weights[i] * _DRAWS)])
    return Forecast(day, ensemble, np.asarray(probability), np.concatenate(sizes))


def _hidden_reach(series: Series) -> float:
    """How far beyond the visible tumor a wall no longer matters, in mm."""
    return max(5 * min(series.spacing), 0.35 * series.radii.max())


def _shape_positions(calibration: Calibration) -> tuple[list[str], np.ndarray]:
    """The parameters that are not rates, and draws of their positions."""
    problem = calibration.fit.problem
    names = [name for name in problem.names if name not in ("growth_rate", *PER_INTERVAL)]
    chosen = problem.per_coordinate(names.__contains__)
    return names, positions_of(problem, calibration.fit.samples)[:, chosen]


def _outlook(calibration: Calibration, rng: np.random.Generator) -> pace.Outlook:
    rates, (_, shapes) = calibration.log_rates, _shape_positions(calibration)
    # What the rates share with the other parameters is no scatter of theirs.
    known = np.column_stack([np.ones(len(shapes)), shapes])
    own = rates - known @ np.linalg.lstsq(known, rates)[0]
    series = calibration.series
    covariance, dimensions = own.T @ own / len(own), len(series.spacing)
    return pace.outlook(rates.mean(0), covariance, series.radii, dimensions, rng, _DRAWS)


def _predict(
    calibration: Calibration, ahead: pace.Outlook, day: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    series, peak = calibration.series, calibration.fit.estimate
    grown = np.exp(calibration.log_rates.mean(0)) @ np.diff(series.days)
    advance = (1 - series.radii[0] / series.radii[-1]) / grown
    times = np.log(pace.growth_times(ahead, day - series.days[-1], advance))
    least, most = np.quantile(times, [_TAIL, 1 - _TAIL])
    nodes = np.linspace(least, most, _NODES)

    nudged = _nudged(calibration, ahead.weights, np.median(times))
    at_nodes = {name: np.repeat(peak[name][None], _NODES, 0) for name in nudged}
    at_nodes["growth_rate"] = np.exp(nodes)
    items = {name: np.concatenate([at_nodes[name], nudged[name]]) for name in nudged}
    model = ImageSeries(IntervalGlioma(calibration.model.name), {}, series.graded)
    furthest = 2 * float(peak["front_width"]) * np.exp(nodes[-1])  # at Fisher's speed
    window = series.window(np.inf if model.glioma.mechanical else furthest + _hidden_reach(series))
    design = series.intervals(window, [len(series.days) - 1], [1.0], model.glioma.mechanical)
    chances = batch_map(_chance, items, model, design, calibration.fit.problem.noise, chunk=1)

    log_sizes = np.log(chances.sum(1, float) * series.voxel_size)
    shares = np.array([np.interp(times, nodes, peaked).mean() for peaked in np.eye(_NODES)])
    probability = np.zeros(series.brain.shape)
    probability[window] = design.scenario.grid.to_image(jnp.asarray(shares @ chances[:_NODES]))
    slopes = np.subtract(*log_sizes[_NODES:].reshape(2, -1)) / (2 * _NUDGE)
    # The outline's own noise: by chance detections, or as large as the fit's misses in size.
    central = chances[np.argmax(shares)]
    by_chance = calibration.correlated[0] * np.sum(central * (1 - central)) / central.sum() ** 2
    missed = np.mean(np.log(calibration.fitted_sizes / series.sizes[1:]) ** 2)
    spread = np.sqrt(slopes @ slopes + max(by_chance, missed))
    sizes = np.interp(times, nodes, log_sizes[:_NODES]) + spread * rng.standard_normal(_DRAWS)
    return probability, np.exp(sizes)


def _nudged(calibration: Calibration, weights: np.ndarray, log_time: float) -> dict[str, Any]:
    """Parameters a short way up, then down, each axis of the posterior of those that are no rates.

    The growth rate follows them along the posterior's ridge. The ridge curves, so the slope of
    the size along these axes is a better guide to its variance than Gaussian draws are.
    """
    problem, (names, shapes) = calibration.fit.problem, _shape_positions(calibration)
    centre, offsets = shapes.mean(0), shapes - shapes.mean(0)
    variances, axes = np.linalg.eigh(offsets.T @ offsets / len(offsets))
    steps = _NUDGE * (axes * np.sqrt(np.maximum(variances, 0))).T
    steps = np.concatenate([steps, -steps])
    rates = calibration.log_rates @ weights
    following = steps @ np.linalg.lstsq(offsets, rates - rates.mean())[0]
    nudged = {
        name: np.asarray(biject_to(problem.priors[name].support)(column))
        for name, column in zip(names, (centre + steps).T, strict=True)
    }
    return nudged | {"growth_rate": np.exp(log_time + following)}


def _chance(params: Params, model: ImageSeries, design: Intervals, noise: Detection) -> Array:
    density = model({**params, **dict.fromkeys(PER_INTERVAL, jnp.zeros(1))}, design)[0]
    return jax.nn.sigmoid(noise.log_odds(params, density)) * design.scenario.grid.inside
