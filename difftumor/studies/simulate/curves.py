"""The models without space: growth laws, radiotherapy, xenograft arms and the removal model."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat

from difftumor.io.configs import Config, Keys
from difftumor.io.parameter_values import read_parameter_values
from difftumor.models import radiotherapy
from difftumor.models.changepoint import ChangepointModel, SimilarArms
from difftumor.models.radiotherapy import LAWS, Exponential, Growth, Radiotherapy
from difftumor.models.removal import Removal, Steps
from difftumor.studies.simulate import common
from difftumor.studies.simulate.common import Simulation


class Volume(Keys):
    volume: PositiveFloat


class Radiation(common.Fractions):
    compartments: Literal[1, 2] = 2
    alpha_beta: PositiveFloat = 10.0


class VolumeSetup(common.Setup):
    start: Volume | None = None
    radiotherapy: Radiation | None = None


class ArmSetup(common.Setup):
    mice: int = Field(8, ge=1, le=1000)
    tumors: int = Field(1, ge=1, le=8)
    arms: int = Field(1, ge=1, le=50)
    pieces: Literal[2, 3] = 2
    start: Volume = Volume(volume=150.0)


def simulate_volume(config: Config, seed: int) -> Simulation:
    setup = config.checked(VolumeSetup)
    law, given = LAWS[setup.model.lower()](), setup.radiotherapy
    if isinstance(law, Exponential) and setup.parameters.get("growth_rate", 0) < 0:
        law = Exponential(may_shrink=True)
    model = Radiotherapy(law, given.compartments, given.alpha_beta) if given else Growth(law)
    params = read_parameter_values(config, setup.parameters, model)
    doses = np.array(list(given.by_day.items() if given else [])).reshape(-1, 2).T
    start, unit = (setup.start.volume, "mm³") if setup.start else (1.0, "× starting volume")
    course = radiotherapy.Course(np.array(setup.time.times), doses[0], doses[1], start)
    columns = {"volume": common.run_solver(config, type(model).__call__, model, params, course)}
    if isinstance(model, Radiotherapy) and model.compartments == 2:
        volumes = common.run_solver(config, Radiotherapy.volumes, model, params, course)
        columns["living"], columns["dead"] = volumes
    series = pd.DataFrame({"time": course.days, **columns})
    return Simulation(model, params, series, dict.fromkeys(columns, unit), "days")


def simulate_xenograft(config: Config, seed: int) -> Simulation:
    setup = config.checked(ArmSetup)
    arm = ChangepointModel(setup.mice, setup.tumors, setup.pieces, baseline=setup.start.volume)
    model = arm if setup.arms == 1 else SimilarArms(arm, setup.arms)
    params = read_parameter_values(config, setup.parameters, model, seed)
    days = np.tile(setup.time.times, (setup.arms, 1))
    volumes = common.run_solver(
        config, _compute_volumes, model, params, days[0] if model is arm else days
    )
    numbers = [range(1, count + 1) for count in (setup.arms, setup.mice, setup.tumors)]
    rows = pd.MultiIndex.from_product([*numbers, days[0]], names=["arm", "mouse", "tumor", "time"])
    series = pd.DataFrame({"volume": volumes.ravel()}, rows).reset_index()
    return Simulation(model, params, series, {"volume": "mm³"}, "days")


def _compute_volumes(model: Any, params: Any, days: np.ndarray) -> Any:
    return 2 ** model(params, days)


def simulate_removal(config: Config, seed: int) -> Simulation:
    setup = config.checked(common.Setup)
    end = setup.time.end
    if not (end and end.is_integer() and end <= common.MAX_REPORTS):
        raise config.refusal("time.end", f"should be a number of steps up to {common.MAX_REPORTS}.")
    model, steps = Removal(), Steps.up_to(int(end))
    params = read_parameter_values(config, setup.parameters, model)
    found = common.run_solver(config, Removal.__call__, model, params, steps)
    left = params["total"] - found.cumsum()
    series = pd.DataFrame({"time": steps.numbers, "found": found, "not_found": left})
    return Simulation(model, params, series, {"found": "cells", "not_found": "cells"}, "steps")
