"""The Occam Plausibility Algorithm (Farrell, Oden and Faghihi, 2015; Lima et al., 2016)."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, PyTree

from difftumor import progress
from difftumor.core.batching import batch_map
from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level
from difftumor.core.model import Model, Params
from difftumor.core.noise import Noise
from difftumor.core.observations import get_noise_parameters
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods.entry import fit_with_fallback, inference_method
from difftumor.methods.importance import importance_sampling, reweigh
from difftumor.methods.morris import Screening, morris
from difftumor.methods.optimize import maximum_likelihood
from difftumor.methods.selection import aic, aic_weights, bic, bic_weights, plausibilities
from difftumor.methods.smc import smc

_WEIGHT_COLUMNS = {"plausibility": "plausibility", "aic": "aic_weight", "bic": "bic_weight"}
_TOLERANCES = {"error": 0.1, "kl": 0.7}
_SUFFICIENT_PRIOR_ESS = 10
_SAMPLERS = ("importance", "smc")


class Data(NamedTuple):
    """What was measured under one design."""

    design: Any
    observed: Any
    noise: PyTree[Noise]


@dataclass(frozen=True)
class OpalSettings:
    """The choices in OPAL.

    Attributes:
        exhaustive: Calibrate and validate every model, not only those on the path.
        criterion: What ranks the models of a category.
        rule: "error" passes a model whose mean prediction, made before it sees the validation
            data, is within `tolerance` of each measurement, as a share of it. "kl" is the paper's
            rule: D_KL/σ² is at most `tolerance` after the update with those data.
        tolerance: By default 0.1 for "error" and 0.7 for "kl".
        threshold: Drop a model when all that it adds to a simpler one has a μ* below this.
        sampler: "importance" hands over to SMC where it does not converge.
        trajectories, levels: Of the Morris screening.
        level: Of intervals.
        starts: Of the samplers' search for modes, in calibration; 0 for none.
    """

    exhaustive: bool = False
    criterion: Literal["plausibility", "aic", "bic"] = "plausibility"
    rule: Literal["error", "kl"] = "error"
    tolerance: float | None = None
    threshold: float = 0.0
    sampler: Literal["importance", "smc"] = "importance"
    trajectories: int = 50
    levels: int = 4
    level: float = DEFAULT_LEVEL
    seed: int = 0
    starts: int = 16

    def __post_init__(self) -> None:
        choices = {"criterion": _WEIGHT_COLUMNS, "rule": _TOLERANCES, "sampler": _SAMPLERS}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"The {name} must be one of {', '.join(allowed)}; not {value!r}.")
        if not 0 < self.limit < np.inf:
            raise InputError(f"The tolerance must be above 0, not {self.tolerance}.")
        check_level(self.level)

    @property
    def limit(self) -> float:
        """The tolerance in force."""
        return _TOLERANCES[self.rule] if self.tolerance is None else self.tolerance


class Validation(NamedTuple):
    """A model against the validation data; arrays have one value per measurement.

    With a pytree of observations, each array is a pytree of that structure.

    Attributes:
        forecast: The predictions of the calibrated draws, one row each.
        error: Of their mean, as a share of the measurement; `error_se` is its Monte Carlo error.
        updated: The fit to calibration and validation data together; `refit` its predictions.
        kl: D_KL of the measurement's distribution from the updated prediction's, both as Gaussians.
        scaled_kl: That over the measurement's variance.
        score: The worst value of what the rule tests.
    """

    forecast: np.ndarray
    error: np.ndarray
    error_se: np.ndarray
    updated: Fit
    refit: np.ndarray
    kl: np.ndarray
    scaled_kl: np.ndarray
    score: float
    valid: bool


@dataclass
class Candidate:
    """One model, and what OPAL found out about it. Stages that it did not reach are None."""

    problem: Problem
    screening: Screening
    category: int | None = None
    calibrated: Fit | None = None
    optimum: Fit | None = None
    validation: Validation | None = None


@dataclass(frozen=True, repr=False)
class Selection:
    """OPAL's result.

    Attributes:
        table: One row per model.
        path: The best model of each category, up to the first that passed.
        selected: The simplest model that passed; if none did, the one that came closest.
    """

    candidates: dict[str, Candidate]
    table: pd.DataFrame
    path: tuple[str, ...]
    selected: str
    settings: OpalSettings

    @property
    def validation(self) -> Validation:
        """That of the selected model."""
        validation = self.candidates[self.selected].validation
        assert validation is not None
        return validation

    @property
    def fit(self) -> Fit:
        """The selected model, fitted to all data: predict with this."""
        return self.validation.updated

    @property
    def fits(self) -> list[Fit]:
        """Every fit that was made."""
        found = [
            (c.calibrated, c.optimum, c.validation and c.validation.updated)
            for c in self.candidates.values()
        ]
        return [fit for fits in found for fit in fits if fit is not None]

    @property
    def failures(self) -> tuple[str, ...]:
        """Why the result should not be trusted."""
        return tuple(
            f"{fit.problem.model.name}, {fit.method}: {failure}"
            for fit in self.fits
            for failure in fit.failures
        )

    def __repr__(self) -> str:
        verdict = "selected" if self.validation.valid else "came closest, but no model passed"
        lines = [f"NOT CONVERGED: {failure}" for failure in self.failures]
        lines += [f"WARNING: {message}" for message in self.fit.warnings]
        return "\n".join([*lines, f"{self.selected} {verdict}", self.table.to_string(index=False)])


@inference_method
def opal(
    models: Sequence[Model],
    calibration: Data,
    validation: Data,
    *,
    priors: Mapping[str, Any] | None = None,
    screening_design: Any = None,
    **settings: Any,
) -> Selection:
    """Find the simplest model that, once calibrated, predicts the validation data.

    Args:
        models: Any models that take these designs. Occam categories rank their parameter counts.
        priors: Replacements for default priors, each used by the models that have its parameter.
        screening_design: Morris screening looks at the last value predicted for this design;
            by default the calibration's.
        settings: The fields of `OpalSettings`.
    """
    chosen = OpalSettings(**settings)
    candidates = {}
    for name, problem in _problems(models, calibration, priors or {}).items():
        progress.status(f"Screening {name}")
        screening = morris(
            problem,
            design=screening_design,
            trajectories=chosen.trajectories,
            levels=chosen.levels,
            level=chosen.level,
            seed=_seed_for(problem, chosen),
        )
        candidates[name] = Candidate(problem, screening)

    path, weights, passed = [], [], False
    for members in _categorise(candidates, chosen.threshold):
        if passed and not chosen.exhaustive:
            break
        weights.append(_calibrate({name: candidates[name] for name in members}, chosen))
        best = str(weights[-1][_WEIGHT_COLUMNS[chosen.criterion]].idxmax())
        verdicts = {
            name: _validate(candidates[name], validation, chosen)
            for name in (members if chosen.exhaustive else [best])
        }
        if not passed:
            path.append(best)
            passed = verdicts[best]

    table = _table(candidates, pd.concat(weights), chosen)
    selected = path[-1] if passed else _runner_up(table, chosen)
    table.insert(8, "selected", table["model"] == selected)
    return Selection(candidates, table, tuple(path), selected, chosen)


def check_models(models: Sequence[Model], noise: PyTree[Noise], priors: Mapping[str, Any]) -> None:
    """Refuse models that OPAL cannot tell apart, and priors that fit none of them."""
    names = [model.name for model in models]
    if not names or len(set(names)) < len(names):
        raise InputError(f"OPAL needs models with distinct names; it was given {names}.")
    known = [{**model.parameters, **get_noise_parameters(noise)} for model in models]
    if unknown := sorted(set(priors).difference(*known)):
        available = ", ".join(dict.fromkeys(name for own in known for name in own))
        raise InputError(f"No model has a parameter {unknown[0]!r}. They have: {available}.")
    for own in known:
        for name in own.keys() & priors.keys():
            own[name].check(name, priors[name])


def _problems(models: Sequence[Model], data: Data, priors: Mapping[str, Any]) -> dict[str, Problem]:
    check_models(models, data.noise, priors)
    problems = {}
    for model in models:
        own = {*model.parameters, *get_noise_parameters(data.noise)} & set(priors)
        problems[model.name] = Problem(model, *data, {name: priors[name] for name in own})
    return problems


def _seed_for(problem: Problem, settings: OpalSettings) -> int:
    """From the model's name, so that its numbers do not depend on which others run."""
    return zlib.crc32(f"{settings.seed} {problem.model.name}".encode()) >> 1


def _categorise(candidates: dict[str, Candidate], threshold: float) -> list[list[str]]:
    """Number the categories of the models that screening keeps, and list their members."""
    effects = {
        n: c.screening.table.set_index("parameter")["mu_star"] for n, c in candidates.items()
    }

    def adds_nothing(name: str) -> bool:
        own = effects[name]
        simpler = [other.index for other in effects.values() if set(other.index) < set(own.index)]
        return any((own.drop(shared) < threshold).all() for shared in simpler)

    sizes = {n: c.problem.dimension for n, c in candidates.items() if not adds_nothing(n)}
    categories = [[n for n in sizes if sizes[n] == size] for size in sorted(set(sizes.values()))]
    for number, members in enumerate(categories, 1):
        for name in members:
            candidates[name].category = number
    return categories


def _sample(problem: Problem, settings: OpalSettings, start: Fit | None = None) -> Fit:
    seed = _seed_for(problem, settings)
    starts = settings.starts if start is None else 0
    # Nothing is ranked by the evidence after an update, so it need not be as precise.
    importance = partial(
        importance_sampling,
        evidence_se=0.03 if start is None else 0.1,
        sufficient_prior_ess=_SUFFICIENT_PRIOR_ESS,
    )
    samplers = [importance, smc] if settings.sampler == "importance" else [smc]
    return fit_with_fallback(problem, samplers, seed=seed, start=start, starts=starts)


def _calibrate(members: dict[str, Candidate], settings: OpalSettings) -> pd.DataFrame:
    posteriors, optima = [], []
    for name, candidate in members.items():
        progress.status(f"Calibrating {name}")
        candidate.calibrated = _sample(candidate.problem, settings)
        progress.status(f"Maximising the likelihood of {name}")
        candidate.optimum = maximum_likelihood(
            candidate.problem,
            seed=_seed_for(candidate.problem, settings),
            start=candidate.calibrated,
            starts=2,
            intervals=False,
        )
        posteriors.append(candidate.calibrated)
        optima.append(candidate.optimum)
    columns = {
        "log_evidence": [fit.log_evidence for fit in posteriors],
        "log_evidence_se": [fit.log_evidence_se for fit in posteriors],
        "plausibility": plausibilities(posteriors),
        "aic_weight": aic_weights(optima),
        "bic_weight": bic_weights(optima),
        "max_log_likelihood": [fit.diagnostics["log_likelihood"] for fit in optima],
        "aic": [aic(fit) for fit in optima],
        "bic": [bic(fit) for fit in optima],
    }
    return pd.DataFrame(columns, index=list(members))


def _validate(candidate: Candidate, data: Data, settings: OpalSettings) -> bool:
    progress.status(f"Validating {candidate.problem.model.name}")
    calibrated = candidate.calibrated
    assert calibrated is not None
    joint = candidate.problem.then(*data)
    forecast = calibrated.predict(data.design)
    if joint.names != calibrated.problem.names:
        raise InputError(
            f"The validation noise adds the parameter {joint.names[-1]}. Give it a value, or use "
            "the calibration's noise."
        )
    updated, rows = reweigh(calibrated, joint, forecast, _seed_for(joint, settings))
    refit = jax.tree.map(lambda values: values[rows], forecast)
    if not updated.converged:
        updated = _sample(joint, settings, start=calibrated)
        refit = updated.predict()

    def compare_leaf(observed: Any, forecast: Any, refit: Any, variances: Any) -> tuple[Any, ...]:
        observed, variance = np.asarray(observed), variances.mean(0)
        error = forecast.mean(0) / observed - 1
        error_se = forecast.std(0) / np.sqrt(calibrated.diagnostics["min_ess"]) / abs(observed)
        ratio = variance / refit.var(0)
        kl = (ratio - np.log(ratio) - 1 + (refit.mean(0) - observed) ** 2 / refit.var(0)) / 2
        tested = abs(error) if settings.rule == "error" else kl / variance
        return error, error_se, kl, kl / variance, tested[~np.isnan(observed)]

    variances = batch_map(_compute_noise_variances, updated.samples, joint)
    structure = jax.tree.structure(joint.observed)
    leaves = map(structure.flatten_up_to, (joint.observed, forecast, refit, variances))
    *columns, tested = zip(*map(compare_leaf, *leaves, strict=True), strict=True)
    error, error_se, kl, scaled_kl = map(structure.unflatten, columns)
    score = float(np.max(np.concatenate(tested)))
    candidate.validation = Validation(
        forecast, error, error_se, updated, refit, kl, scaled_kl, score, score <= settings.limit
    )
    return candidate.validation.valid


def _compute_noise_variances(params: Params, problem: Problem) -> PyTree[Array]:
    def compute_variance(observed: Array, noise: Any) -> Array:
        return jnp.broadcast_to(noise.variance, observed.shape)

    return jax.tree.map(
        compute_variance, problem.observed, problem.apply_noise(params, problem.observed)
    )


def _table(
    candidates: dict[str, Candidate], weights: pd.DataFrame, settings: OpalSettings
) -> pd.DataFrame:
    table = weights.reindex(list(candidates))
    checked = {name: c.validation for name, c in candidates.items() if c.validation is not None}
    table.insert(
        0, "category", pd.Series({n: c.category for n, c in candidates.items()}, dtype="Int64")
    )
    table.insert(6, "valid", pd.Series({n: v.valid for n, v in checked.items()}, dtype="boolean"))
    table["parameters"] = [c.problem.dimension for c in candidates.values()]
    table["validation_score"] = pd.Series({name: v.score for name, v in checked.items()})
    table["margin"] = settings.limit - table["validation_score"]
    return table.reset_index(names="model")


def _runner_up(table: pd.DataFrame, settings: OpalSettings) -> str:
    """When no category's best passed: the simplest that did, or else the nearest miss."""
    passed = table[table["valid"].fillna(False)]
    if passed.empty:
        return table.sort_values("validation_score")["model"].iloc[0]
    order = ["category", _WEIGHT_COLUMNS[settings.criterion]]
    return passed.sort_values(order, ascending=[True, False])["model"].iloc[0]
