"""From profiles and the user's choices to a Problem, at any resolution."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from difftumor.core.noise import CorrelatedInSpace, Normal
from difftumor.core.problem import Problem
from difftumor.equations.pde import PDE
from difftumor.errors import InputError
from difftumor.io.profiles import Profiles
from difftumor.models import profile_errors
from difftumor.models.invasion import Assay, paper_start
from difftumor.models.invasion_defaults import DataScales, ModelDefaults, get_model_defaults

_MAX_SCALES = DataScales(length=20, duration=200, level=10)  # of dimensionless data
_SAME_START = 0.004  # what rounding and sampling leave between two copies of one start


class Resolution(NamedTuple):
    """Cells along each axis, and steps as a multiple of the model's default."""

    cells: int
    refine: float


@dataclass(frozen=True)
class Setup:
    """All that defines a fit but the solver's resolution.

    Attributes:
        priors: A prior or a float for each of the model's parameters.
        has_relative_noise: Whether the noise has a part that grows with the value.
    """

    profiles: Profiles
    model: PDE
    from_paper: bool
    box: np.ndarray
    priors: dict[str, Any]
    has_relative_noise: bool

    @property
    def defaults(self) -> ModelDefaults:
        return get_model_defaults(self.model)

    @property
    def free_names(self) -> list[str]:
        return [name for name, prior in self.priors.items() if not isinstance(prior, float)]

    @property
    def times(self) -> np.ndarray:
        """Counted from the start."""
        return self.profiles.times - (0 if self.from_paper else self.profiles.times[0])

    @property
    def observed(self) -> np.ndarray:
        """The values that are fitted: a profile at the start says nothing of the parameters."""
        return np.where(self.times[:, None, None] > 0, self.profiles.values, np.nan)

    @cached_property
    def first_profiles(self) -> dict[str, profile_errors.MeasuredProfile]:
        """Of the fields that were measured at the first time."""
        data = self.profiles
        label = f"{data.name}: the first profile of %s, at time {data.times[0]:g},"
        # Diffusion smooths a single density by itself. Cells would climb the noise in a matrix.
        return {
            name: profile_errors.MeasuredProfile(
                label.replace("%s", name), data.points, values, should_smooth=name != "density"
            )
            for name, values in zip(data.fields, data.values[0], strict=True)
            if not np.isnan(values).all()
        }

    @cached_property
    def noise(self) -> CorrelatedInSpace:
        data = self.profiles
        return profile_errors.build_profile_noise(
            data.fields, data.points, data.values, data.counts
        )

    @property
    def units(self) -> dict[str, str]:
        """Of the axes, the fields and the parameters."""
        stated, parameters = self.profiles.units, self.model.parameters
        if self.defaults.is_dimensionless:
            return {name: stated.get(name) or "dimensionless" for name in (*stated, *parameters)}
        units = {name: unit or "the file's unit" for name, unit in stated.items()}
        symbols = {"time": stated["time"] or "time", "position": stated["position"] or "length"}
        derived = {n: text.format_map(units | symbols) for n, text in self.defaults.units.items()}
        return units | {name: p.unit for name, p in parameters.items()} | derived

    def build_assay(self, cells: int, points: np.ndarray | None = None) -> Assay:
        def evaluate_first_profiles(centers: np.ndarray) -> dict[str, np.ndarray]:
            axes = [np.unique(x) for x in np.moveaxis(centers, -1, 0)]
            state = {name: profile.evaluate(axes) for name, profile in self.first_profiles.items()}
            return self.defaults.complete_state(state)

        start = paper_start if self.from_paper else evaluate_first_profiles
        points = self.profiles.points if points is None else points
        return Assay(
            self.times, points, self.profiles.fields, start=start, box=self.box, cells=cells
        )

    def build_simple_problem(self, resolution: Resolution) -> Problem:
        """The PDE with independent noise, and an exact start and solver: least squares."""
        pde = replace(self.model, refine=self.model.refine * resolution.refine)
        fixed = {f"noise_cv_{f}": 0.0 for f in self.profiles.fields if not self.has_relative_noise}
        assay = self.build_assay(resolution.cells)
        return Problem(pde, assay, self.observed, self.noise.noise, self.priors | fixed)

    def build_full_problem(self, resolution: Resolution) -> Problem:
        """The PDE with correlated noise, and the errors of a measured start as parameters."""
        simple = self.build_simple_problem(resolution)
        model: Any = simple.model
        if not self.from_paper:
            edges = np.linspace(self.box[:, 0], self.box[:, 1], resolution.cells + 1).T
            centers = list((edges[:, 1:] + edges[:, :-1]) / 2)
            initial_state = profile_errors.UncertainInitialState(
                self.first_profiles, centers, self.noise, self.defaults.complete_state
            )
            model = profile_errors.ProfileModel(model, initial_state)
        return Problem(model, simple.design, self.observed, self.noise, self.priors | simple.fixed)

    def build_pde_problem(self, resolution: Resolution, observed: np.ndarray) -> Problem:
        """The PDE without noise parameters, for the methods that give no intervals."""
        simple = self.build_simple_problem(resolution)
        return Problem(simple.model, simple.design, observed, Normal(1.0), self.priors)


def build_setup(
    profiles: Profiles,
    model: PDE,
    start: str,
    box: Any,
    given: Mapping[str, Any],
    noise: str | None,
) -> Setup:
    """Check the user's choices against the data, and fill in the defaults."""
    name, defaults = profiles.name, get_model_defaults(model)
    allows_paper = defaults.has_paper_start and min(profiles.times[0], profiles.points.min()) >= 0
    if start == "paper" and not allows_paper:
        raise InputError(
            f"{name}: the paper's start is for the haptotaxis model, with times and positions "
            "from 0 on. Use --start data."
        )
    from_paper = start == "paper" or (
        start == "auto" and allows_paper and agrees_with_paper_start(profiles)
    )
    box = _find_box(profiles, from_paper) if box is None else _validate_box(profiles, box)
    duration = float(profiles.times[-1] - (0 if from_paper else profiles.times[0]))
    if not (duration > 0 and np.ptp(box, axis=1).all() and np.ptp(profiles.points, axis=0).all()):
        raise InputError(f"{name} has one time or one position only. It needs several.")
    scales = DataScales(
        float(np.ptp(box, axis=1).max()), duration, float(np.nanmax(profiles.values))
    )
    given = _validate_priors(given, model)
    if defaults.is_dimensionless:
        _check_scales(name, scales, has_default_priors=len(given) < len(model.parameters))
    is_mixed = noise == "mixed" if noise else profiles.fields != ("density",)
    priors = defaults.build_priors(model, scales) | given
    setup = Setup(profiles, model, from_paper, box, priors, is_mixed)
    if not setup.free_names:
        raise InputError("Every parameter is fixed. Leave at least one free.")
    count = np.sum(~np.isnan(setup.observed))
    if count < (required := len(setup.free_names) + 3 * len(profiles.fields)):
        raise InputError(
            f"{name} has {count} values after the start, and the fit needs {required}. "
            "Add data, or fix some parameters with --fix."
        )
    return setup


def agrees_with_paper_start(profiles: Profiles) -> bool:
    """Whether the profile at time 0, if there is one, is the paper's apart from noise."""
    if profiles.times[0] > 0:
        return True
    paper = paper_start(profiles.points)
    expected, first = np.array([paper[name] for name in profiles.fields]), profiles.values[0]
    if np.nanmax(np.abs(first - expected)) < _SAME_START:
        return True
    # Noise alone leaves neighbouring differences unrelated; another start gives them one sign.
    rows = [row[~np.isnan(row)] for row in (first - expected) / (np.abs(first) + expected + 0.1)]
    products = [row[1:] * row[:-1] for row in rows]
    pooled, squares = np.concatenate(products), np.concatenate(rows) ** 2
    is_correlated = any(p.sum() > 3.2 * np.linalg.norm(p) for p in [*products, pooled])
    return not (is_correlated or pooled.sum() > 0.8 * squares.sum() or squares.mean() > 0.2**2)


def _find_box(profiles: Profiles, from_paper: bool) -> np.ndarray:
    bounds = []
    for x in map(np.unique, profiles.points.T):
        if from_paper:
            bounds.append((0.0, max(1.0, x[-1])))
        elif len(x) > 1 and np.isclose(x[0], (x[1] - x[0]) / 2, rtol=0.01, atol=0):
            bounds.append((0.0, x[-1] + (x[-1] - x[-2]) / 2))  # centres of bins that begin at 0
        else:
            bounds.append((x[0], x[-1]))
    return np.array(bounds)


def _validate_box(profiles: Profiles, box: Any) -> np.ndarray:
    points, bounds = profiles.points, np.ravel(np.asarray(box, float))
    if bounds.size in (2, 2 * points.shape[1]) and np.isfinite(bounds).all():
        bounds = np.broadcast_to(bounds.reshape(-1, 2), (points.shape[1], 2))
        if np.all((bounds[:, 0] <= points) & (points <= bounds[:, 1])):
            return bounds
    raise InputError(
        f"The box needs a low and a high end for each axis, around all positions of "
        f"{profiles.name}: these run from {points.min():g} to {points.max():g}."
    )


def _validate_priors(given: Mapping[str, Any], model: PDE) -> dict[str, Any]:
    names, priors = {name.lower(): name for name in model.parameters}, {}
    for typed, prior in given.items():
        if (name := names.get(typed.lower())) is None or name in priors:
            raise InputError(
                f"{typed!r} is no parameter of the {model.name} model, or is given twice. "
                f"The model has: {', '.join(names.values())}."
            )
        priors[name] = prior if hasattr(prior, "log_prob") else float(prior)
        model.parameters[name].check(name, priors[name])
        if priors[name] == math.inf:
            raise InputError(f"{name} cannot be infinite. Give a large number.")
    return priors


def _check_scales(name: str, scales: DataScales, has_default_priors: bool) -> None:
    if scales.level > _MAX_SCALES.level:
        raise InputError(
            f"{name} has a value of {scales.level:g}, but the haptotaxis model takes densities "
            "near 1. Divide each field by its reference level, or use --model fisher."
        )
    is_off_scale = max(scales.length, 1 / scales.length) > _MAX_SCALES.length
    if has_default_priors and (is_off_scale or scales.duration > _MAX_SCALES.duration):
        raise InputError(
            f"{name} spans a length of {scales.length:g} and a time of {scales.duration:g}, but "
            "the default priors suit about 1 and 10. Rescale the data, or give every --prior."
        )
