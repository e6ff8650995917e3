"""A fit as tables."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from difftumor.core.fit import Fit, interval
from difftumor.core.model import bounds, quantiles
from difftumor.studies.invasion.fitting import Reference
from difftumor.studies.invasion.setup import Setup

_CURVE_DRAWS = 128
_CURVE_POINTS = 160
_MAX_CURVE_VALUES = 2e7


@dataclass(frozen=True)
class InvasionDetails:
    """What `run_invasion` found.

    Attributes:
        reference: Where the method started; None for gradient matching.
    """

    setup: Setup
    fit: Fit
    reference: Reference | None
    level: float

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """One row per parameter of the model. A fixed one has its value, and no interval."""
        setup, names = self.setup, list(self.setup.model.parameters)
        table = self.fit.summary(self.level).set_index("parameter").reindex(names)
        table["estimate"] = table["estimate"].fillna(
            {name: setup.priors[name] for name in names if name not in setup.free_names}
        )
        table.loc[list(getattr(self.fit, "unmatched", ())), "estimate"] = np.nan
        table["unit"] = [setup.units[name] for name in names]
        table["status"] = [self._get_status(name) for name in names]
        table[["prior_low", "prior_high"]] = np.array([self._get_range(name) for name in names])
        first = ["parameter", "estimate", "lower", "upper", "sd"]
        return table.reset_index()[[*first, "unit", "status", "prior_low", "prior_high"]]

    @cached_property
    def noise(self) -> pd.DataFrame:
        """Each field's noise, for one replicate."""
        assert self.reference is not None
        values, fields = self.reference.noise_fit.estimate, self.setup.profiles.fields
        values = values | self.reference.least_squares.fit.estimate
        parts = {k: [float(values.get(f"noise_{k}_{n}", 0)) for n in fields] for k in ("sd", "cv")}
        shared = {
            f"correlation_{k}": float(values[f"noise_space_{k}"]) for k in ("fraction", "scale")
        }
        return pd.DataFrame({"field": fields, **parts, **shared})

    @cached_property
    def profiles(self) -> pd.DataFrame:
        """Each value beside the fitted one, with the interval of the latter."""
        data = self.setup.profiles
        present = ~np.isnan(data.values)
        time, field, point = np.nonzero(present)
        where = dict(zip(("position", "y"), data.points[point].T, strict=False))
        fitted = self._curves[..., : len(data.points)][:, present]
        return pd.DataFrame(
            {
                "time": data.times[time],
                **where,
                "field": np.array(data.fields)[field],
                "observed": data.values[present],
                "replicates": data.counts[present],
                **dict(zip(("predicted", "lower", "upper"), fitted, strict=True)),
            }
        )

    @property
    def curves(self) -> tuple[np.ndarray, np.ndarray]:
        """Points to draw the fit at, and there its value and interval: (3, time, field, point)."""
        if len(self._line):
            return self._line, self._curves[..., -len(self._line) :]
        return self.setup.profiles.points, self._curves

    def list_with_status(self, status: str) -> list[str]:
        return list(self.parameters["parameter"][self.parameters["status"] == status])

    @cached_property
    def _line(self) -> np.ndarray:
        box = self.setup.box
        return np.linspace(box[:, 0], box[:, 1], _CURVE_POINTS if len(box) == 1 else 0)

    @cached_property
    def _curves(self) -> np.ndarray:
        problem = self.fit.problem
        points = np.concatenate([self.setup.profiles.points, self._line])
        design = self.setup.build_assay(problem.design.grid.image_shape[0], points)
        size = len(design.times) * len(design.fields) * len(points)
        count = int(np.clip(_MAX_CURVE_VALUES / size, 20, _CURVE_DRAWS))
        # The estimate goes first among the draws, so that one compiled program serves both.
        draws = {
            name: np.concatenate([self.fit.estimate[name][None], x[:: max(len(x) // count, 1)]])
            for name, x in self.fit.samples.items()
        }
        both = dataclasses.replace(self.fit, draws={n: x[None, :count] for n, x in draws.items()})
        predicted = both.predict(design)
        if self.fit.draws is None:
            blank = np.full_like(predicted[0], np.nan)
            return np.stack(
                [blank if getattr(self.fit, "unmatched", ()) else predicted[0], blank, blank]
            )
        return np.stack([predicted[0], *interval(predicted[1:], self.level)])

    def _get_range(self, name: str) -> np.ndarray:
        """The bounds of a prior, or of nearly all of it; NaN for a fixed parameter."""
        if name not in self.setup.free_names:
            return np.full(2, np.nan)
        prior = self.setup.priors[name]
        return np.array(bounds(prior) or quantiles(prior, np.array([1e-6, 1 - 1e-6])), float)

    def _get_status(self, name: str) -> str:
        """Undetermined: the 90% interval covers half of the prior, or spans a factor of three."""
        if name not in self.setup.free_names:
            return "fixed"
        if name in getattr(self.fit, "unmatched", ()):
            return "undetermined"
        (low, high), estimate = self._get_range(name), float(self.fit.estimate[name])
        if self.reference is None:
            return "at limit" if min(estimate - low, high - estimate) < 1e-7 * high else "estimated"
        linear = self.reference.least_squares
        index, mode = linear.names.index(name), linear.fit.estimate[name]
        sd = linear.covariance[index, index] ** 0.5
        unbounded = mode + linear.compute_shift(linear.residuals)[index]
        if (mode > high - sd and unbounded > high + sd) or (
            low > 0 and mode < low + sd and unbounded < low - sd
        ):
            return "at limit"
        ends = (
            interval(self.fit.samples[name])
            if self.fit.draws
            else estimate + sd * np.array([-1.645, 1.645])
        )
        marks = quantiles(self.setup.priors[name], np.linspace(0.005, 0.995, 100))
        is_vague = np.ptp(np.searchsorted(marks, ends)) > 50 or ends[1] > 3 * ends[0]
        return "undetermined" if is_vague else "determined"
