"""Build each arm's Problem, and fit it with the number of segments that predicts better."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from difftumor.core.problem import Problem
from difftumor.io.volumes import TUMOR_KEYS
from difftumor.methods.changepoint import sampler
from difftumor.methods.changepoint.sampler import ChangepointFit
from difftumor.models.changepoint import ChangepointModel, SimilarArms
from difftumor.studies.xenograft.data import Experiment
from difftumor.studies.xenograft.features import ArmFit, ArmPosterior

type Group = tuple[str, ...]  # arms that borrow from each other; mostly one alone

MIN_GAIN = 2.0  # of three segments over two, in standard errors
_MAX_MOUSE_SWEEPS = 4096 * sampler.DRAW_COUNT
_SLOTS = ["mouse_slot", "tumor_slot", "visit_slot"]


def build_model(data: Experiment, **settings: Any) -> ChangepointModel:
    """One model for all arms, padded so that studies of similar size share a compiled program."""
    first = data.frame[~data.frame["below"]].groupby(TUMOR_KEYS)["volume"].first()
    mouse_count, tumor_count = (int(data.frame[slot].max()) + 1 for slot in _SLOTS[:2])
    step = 2 ** max(3, int(math.log2(mouse_count)) - 2)
    padded_count = math.ceil(mouse_count / step) * step
    return ChangepointModel(padded_count, tumor_count, baseline=first.median(), **settings)


def build_problem(data: Experiment, arms: Group, model: ChangepointModel) -> Problem:
    """The Problem of one arm, or of several with a between-arm level."""
    rows = pd.concat([data.get_rows(arm).assign(arm_slot=i) for i, arm in enumerate(arms)])
    rows = rows[rows["is_modelled"]]
    visit_count = 2 ** max(6, math.ceil(math.log2(data.frame["visit_slot"].max() + 1)))
    shape = len(arms), model.mice, model.tumors, visit_count
    days, volumes, limit = (np.full(shape, value) for value in (0.0, np.nan, 0.0))
    index = tuple(rows[slot].to_numpy() for slot in ("arm_slot", *_SLOTS))
    days[index], volumes[index] = rows["day"], rows["volume"].mask(rows["below"], 0)
    limit[index] = rows["limit"].where(rows["below"], rows["volume"].clip(upper=data.limit or 0))
    if len(arms) == 1:
        return model.problem(days[0], volumes[0], limit[0])
    return SimilarArms(model, len(arms)).problem(days, volumes, limit)


def fit_arms(
    data: Experiment, models: Mapping[Group, ChangepointModel], seed: int, *, choose_shape: bool
) -> tuple[dict[str, ArmFit], pd.DataFrame]:
    """Return each arm's fit, and the table of their shapes.

    Args:
        choose_shape: Whether to try three segments too, where tumors shrink.
    """
    fits = _start_fits(data, models, seed)
    gains: dict[Group, tuple[float, float]] = {}
    delayed_models = {
        group: replace(model, pieces=3)
        for group, model in models.items()
        if choose_shape and _has_response(data, group, fits[group])
    }
    delayed_fits = _start_fits(data, delayed_models, seed)
    while delayed_fits:  # popping frees the draws of the rejected fit
        group, fit = delayed_fits.popitem()
        gain, error = gains[group] = sampler.compare_leave_one_out(fit, fits[group])
        if gain > MIN_GAIN * error:
            fits[group] = fit
    pending = [group for group, fit in fits.items() if not fit.converged]
    max_sweeps = min(sampler.MAX_SWEEPS, _MAX_MOUSE_SWEEPS // next(iter(models.values())).mice)
    extended = sampler.fit_changepoint_problems(
        [fits[group] for group in pending], [seed] * len(pending), _get_features, max_sweeps
    )
    fits |= zip(pending, extended, strict=True)
    arm_fits, rows = {}, {}
    for group, fit in fits.items():
        for arm, draws in zip(group, fit.arms, strict=True):
            names = data.get_rows(arm)[["subject", "tumor"]].drop_duplicates()
            arm_fits[arm] = ArmFit(draws, fit, names)
            gain = gains.get(group, (np.nan, np.nan))
            rows[arm] = (arm, draws.model.pieces, *gain, fit.chains.step_count)
    order = [arm for arm in data.arms if arm in arm_fits]
    columns = ["arm", "pieces", "three_piece_gain", "three_piece_gain_se", "sweeps"]
    shapes = pd.DataFrame([rows[arm] for arm in order], columns=columns)
    return {arm: arm_fits[arm] for arm in order}, shapes


def _start_fits(
    data: Experiment, models: Mapping[Group, ChangepointModel], seed: int
) -> dict[Group, ChangepointFit]:
    """Fit with chains of the shortest length, converged or not."""
    problems = [build_problem(data, group, model) for group, model in models.items()]
    # Seeded by name, an arm's random numbers do not depend on the other arms.
    seeds = [
        (seed, model.pieces, zlib.crc32("\n".join(group).encode()))
        for group, model in models.items()
    ]
    fits = sampler.fit_changepoint_problems(problems, seeds, _get_features, sampler.DRAW_COUNT)
    return dict(zip(models, fits, strict=True))


def _get_features(draws: sampler.ArmDraws) -> dict[str, np.ndarray]:
    return ArmPosterior(draws).features


def _has_response(data: Experiment, arms: Sequence[str], fit: ChangepointFit) -> bool:
    """Whether most tumors of one of the `arms` regress, or halve from their maximum.

    Elsewhere a third segment would only describe slowing growth as a response.
    """
    for arm, posterior in zip(arms, map(ArmPosterior, fit.arms), strict=True):
        rows = data.get_rows(arm)
        tumors = [rows[key] for key in TUMOR_KEYS]
        halves = rows["volume"] < rows["volume"].groupby(tumors).cummax() / 2
        regresses = "regression_rate" in posterior.features and posterior.regresses.mean() > 0.5
        if regresses or halves.groupby(tumors).any().mean() >= 0.5:
            return True
    return False
