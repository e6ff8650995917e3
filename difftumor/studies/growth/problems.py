"""From a table of sizes to one population Problem per model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from difftumor.core.hierarchy import HierarchicalModel
from difftumor.core.hierarchy_problem import PopulationProblem
from difftumor.core.model import Model
from difftumor.core.noise import Censored
from difftumor.equations.dosing import DosingRegimen
from difftumor.equations.ode import ODE
from difftumor.errors import InputError
from difftumor.io.growth_tables import GrowthTable
from difftumor.io.model_files import ModelFile, is_model_reference, load_model
from difftumor.models import growth
from difftumor.models.growth_priors import Scales, build_noise, build_priors

_BUILT_IN_MODELS = (*growth.UNTREATED_MODELS, *growth.TREATED_MODELS, *growth.DOSED_MODELS)
_MAX_CORRELATED_EFFECTS = 3
_MIN_SHRINKING_FRACTION = 0.1
_DELAY_AFTER_DOSE = 1e-6  # days; an ODE is observed before the doses of the same time


@dataclass(frozen=True)
class Cohort:
    """The subjects of a table, with the day on which each one's model starts.

    `observations` has no size of 0, and `doses` no amount of 0.
    """

    source: GrowthTable
    observations: pd.DataFrame
    doses: pd.DataFrame
    start_days: pd.Series
    scales: Scales
    notes: tuple[str, ...]

    @property
    def subjects(self) -> pd.Index:
        return self.start_days.index

    def split_by_subject(self, frame: pd.DataFrame) -> list[pd.DataFrame]:
        groups = dict(iter(frame.groupby("subject", sort=False)))
        return [groups.get(subject, frame[:0]) for subject in self.subjects]


def build_cohort(source: GrowthTable, start_day: float | None) -> Cohort:
    table, notes = source.table, []
    observations, doses = source.observations, source.doses[source.doses["amount"] > 0]
    sizes = observations["volume"]
    is_varied = observations[sizes > 0].groupby("subject")["day"].nunique() > 1
    if is_varied.sum() < 2:
        raise InputError(
            f"{table.name}: a population needs 2 or more subjects with positive sizes on 2 or "
            f"more days; found {is_varied.sum()}. Check the column of the subjects."
        )
    if len(bounded := observations[observations["limit"] > 0]):
        cause = "LIMIT bounds a censored size on its other side, which is not supported. Clear it."
        raise table.refusal(cause, bounded["row"].iloc[0])
    if (is_zero := sizes == 0).any():
        smallest = sizes[~is_zero].min()
        observations = observations.copy()
        observations.loc[is_zero, ["volume", "censoring"]] = smallest, -1
        notes.append(f"{is_zero.sum()} sizes of 0 count as under the smallest other, {smallest:g}.")
    first_days = pd.concat([observations, doses]).groupby("subject")["day"].min()
    first_days = first_days.reindex(source.covariates.index)
    if start_day is not None and not start_day <= first_days.min():
        raise InputError(f"start_day={start_day:g} is after day {first_days.min():g} of the table.")
    start_days = first_days.fillna(first_days.min())
    if start_day is not None:
        start_days = pd.Series(start_day, first_days.index)
    scales = _measure_scales(observations, doses, start_days)
    return Cohort(source, observations, doses, start_days, scales, tuple(notes))


def _measure_scales(
    observations: pd.DataFrame, doses: pd.DataFrame, start_days: pd.Series
) -> Scales:
    groups = observations.groupby("subject")
    first, last = groups[["day", "volume"]].first(), groups[["day", "volume"]].last()
    spans = (last["day"] - first["day"]).where(lambda days: days > 0)
    changes = (last["volume"] / first["volume"]).apply(np.log).where(spans.notna()).dropna()
    duration = (last["day"] - start_days)[changes.index].median()
    gaps = doses.groupby("subject")["day"].diff().where(lambda days: days > 0).dropna()
    delays = (first["day"] - start_days[first.index]) * max((changes / spans).median(), 0)
    return Scales(
        initial_volume=(first["volume"] * np.exp(-delays)).median(),
        max_volume=float(groups["volume"].max().quantile(0.9)),
        duration=duration,
        rate=max(float((changes / spans).abs().quantile(0.75)), 0.1 / duration),
        total_dose=doses.groupby("subject")["amount"].sum().median() if len(doses) else 1.0,
        dose_interval=gaps.median() if len(gaps) else duration / 10,
        is_shrinking=doses.empty and (changes < 0).mean() > _MIN_SHRINKING_FRACTION,
    )


def select_models(
    cohort: Cohort, models: Sequence[str | Model] | None
) -> tuple[list[Model], list[ModelFile]]:
    """The named models, or those that suit the table; and the files that were run for them."""
    classes: Sequence[Any] = (*growth.UNTREATED_MODELS, *growth.TREATED_MODELS)
    defaults: Sequence[Any] = growth.UNTREATED_MODELS
    if len(cohort.doses):
        classes, defaults = (*growth.UNTREATED_MODELS, *growth.DOSED_MODELS), growth.DOSED_MODELS
    elif cohort.scales.is_shrinking:
        defaults = growth.ExponentialGrowth, growth.GompertzGrowth, *growth.TREATED_MODELS
    if models is None:
        return [model_class() for model_class in defaults], []
    by_key, selected, files = {_to_key(c.label): c for c in classes}, [], []
    for model in [models] if isinstance(models, str | Model) else models:
        if isinstance(model, Model):
            selected.append(model)
        elif is_model_reference(model):
            files.append(load_model(model))
            selected.append(files[-1].model)
        elif _to_key(model) in by_key:
            selected.append(by_key[_to_key(model)]())
        else:
            needs_doses = _to_key(model) in (_to_key(c.label) for c in growth.DOSED_MODELS)
            cause = "needs doses, which the table lacks" if needs_doses else "is unknown"
            labels = ", ".join(model_class.label for model_class in classes)
            raise InputError(f"The model {model!r} {cause}. Choose from {labels} or FILE.py:CLASS.")
    names = [model.name for model in selected]
    if not names or len(set(names)) < len(names):
        raise InputError(f"models must name one or more models, each once; got {names}.")
    return selected, files


def _to_key(name: str) -> str:
    return re.sub(r"^von|[\W_]", "", name.lower())


def uses_doses(model: Model) -> bool:
    return isinstance(model, (ODE, *growth.DOSED_MODELS))


@dataclass(frozen=True)
class Settings:
    """The arguments of `run_growth` that shape each Problem."""

    priors: Mapping[str, Any]
    random_effects: Sequence[str] | None
    covariance: Literal["full", "diagonal"] | None
    noise: str
    compartment: str | None
    start_day: float | None


def build_designs(
    cohort: Cohort, model: Model, settings: Settings, days: Sequence[np.ndarray]
) -> list[Any]:
    """Each subject's design for its `days`. A built-in model counts them from the start."""
    is_built_in, doses = isinstance(model, _BUILT_IN_MODELS), cohort.doses
    has_regimen = isinstance(model, ODE) or (uses_doses(model) and len(doses))
    if has_regimen:
        names = _name_compartments(cohort, model, settings.compartment)
        doses = doses.assign(compartment=np.array(names, object))
    designs = []
    for times, rows, start in zip(
        days, cohort.split_by_subject(doses), cohort.start_days, strict=True
    ):
        if not is_built_in and settings.start_day is None:
            start = min(cohort.start_days.min(), 0.0)
        origin = start if is_built_in else 0.0
        times = times if len(times) else np.array([start])
        if not has_regimen:
            designs.append(times - origin)
            continue
        delays = _DELAY_AFTER_DOSE * np.isin(times, rows["day"][rows["precedes_observation"]])
        regimen = DosingRegimen(
            times + delays - origin,
            rows["day"] - origin,
            rows["amount"],
            list(rows["compartment"]),
            dose_durations=rows["duration"] if doses["duration"].any() else None,
            initial_time=start - origin,
        )
        designs.append(regimen)
    return designs


def _name_compartments(cohort: Cohort, model: Model, compartment: str | None) -> list[str | None]:
    """The state that receives each dose. As in NONMEM, CMT counts the states; 1 by default."""
    numbers, name = cohort.doses["compartment"].fillna(1), cohort.source.table.name
    is_built_in = isinstance(model, _BUILT_IN_MODELS)
    if (is_built_in or compartment) and numbers.nunique() > 1:
        raise InputError(
            f"{name}: the doses have several values of CMT, but {model.name} takes them in one "
            "compartment. Fit your own ODE, whose states CMT then counts."
        )
    if is_built_in or compartment or not isinstance(model, ODE):
        return ["drug" if is_built_in else compartment] * len(numbers)
    states = list(
        model.compute_initial_state({n: p.prior.mean for n, p in model.parameters.items()})
    )
    if not numbers.isin(range(1, len(states) + 1)).all():
        raise InputError(f"{name}: CMT must count one of {states}. Name one with --compartment.")
    return [states[int(number) - 1] for number in numbers]


def build_problem(cohort: Cohort, model: Model, settings: Settings) -> PopulationProblem:
    priors = build_priors(model, cohort.scales) if isinstance(model, _BUILT_IN_MODELS) else {}
    priors |= {name: prior for name, prior in settings.priors.items() if name in model.parameters}
    if settings.random_effects is None:
        shared = getattr(model, "shared_parameters", ())
        fixed = [name for name, prior in priors.items() if isinstance(prior, int | float)]
        effects = [name for name in model.parameters if name not in (*shared, *fixed)]
    else:
        effects = [name for name in settings.random_effects if name in model.parameters]
    default = (
        "full" if len(effects) <= _MAX_CORRELATED_EFFECTS and cohort.doses.empty else "diagonal"
    )
    population = HierarchicalModel(model, effects, settings.covariance or default)
    priors |= {
        name: prior
        for name, prior in settings.priors.items()
        if name in population.parameters or name.startswith("noise_")
    }
    series = cohort.split_by_subject(cohort.observations)
    noise: Any = build_noise(settings.noise, cohort.scales)
    if cohort.observations["censoring"].any():
        noise = [_censor_series(noise, rows) for rows in series]
    return population.build_problem(
        build_designs(cohort, model, settings, [rows["day"].to_numpy() for rows in series]),
        [rows["volume"].to_numpy() if len(rows) else np.full(1, np.nan) for rows in series],
        noise,
        priors,
        covariates=pd.DataFrame(index=cohort.subjects),
    )


def _censor_series(noise: Any, rows: pd.DataFrame) -> Censored:
    flags, sizes = (rows["censoring"], rows["volume"]) if len(rows) else (np.zeros(1), 1.0)
    return Censored(noise, *(np.where(flags == side, sizes, side * np.inf) for side in (-1, 1)))
