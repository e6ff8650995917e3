"""A user's PDE, in the domain of the glioma models, or a user's ODE under doses."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from difftumor.core.model import Model, Params
from difftumor.equations.dosing import DosingRegimen
from difftumor.equations.ode import ODE
from difftumor.equations.pde import PDE
from difftumor.errors import InputError
from difftumor.io.configs import Config
from difftumor.io.parameter_values import read_parameter_values
from difftumor.studies.simulate import brain, common
from difftumor.studies.simulate.common import Fields, Simulation


class Doses(common.Course):
    compartment: str | None = None


class ODESetup(common.Setup):
    doses: Doses | None = None
    refine: common.Refine = 1.0


def simulate_model(model: Model, config: Config, seed: int) -> Simulation:
    """Run `model` under the keys that its kind of equation takes."""
    if isinstance(model, PDE):
        return _simulate_pde(config, model, seed)
    if isinstance(model, ODE):
        return _simulate_ode(config, model, seed)
    raise InputError(f"simulate takes a subclass of PDE or ODE, and {model.name} is neither.")


def _simulate_pde(config: Config, model: PDE, seed: int) -> Simulation:
    setup = config.checked(brain.Setup)
    params = read_parameter_values(config, setup.parameters, model, seed)
    images = brain.DomainImages(config, setup)
    scenario, backdrop = brain.build_scenario(setup, images, model.mechanical)
    states = _solve_or_reject(config, model, setup.refine, params, scenario)
    grid = images.grid
    totals = {
        name: states[name].reshape(len(scenario.days), -1).sum(1) * grid.voxel_size
        for name in model.species
    }
    units = dict.fromkeys(totals, "mm²" if grid.values.ndim == 2 else "mm³")
    stacks = {name: states[name].astype(np.float32) for name in model.species}
    fields = Fields(stacks, grid.spacing, "mm", grid=grid, backdrop=backdrop)
    series = pd.DataFrame({"time": np.asarray(scenario.days), **totals})
    return Simulation(model, params, series, units, "days", fields, images.read, images.warnings)


def _simulate_ode(config: Config, model: ODE, seed: int) -> Simulation:
    setup = config.checked(ODESetup)
    params, times = read_parameter_values(config, setup.parameters, model, seed), setup.time.times
    regimen = DosingRegimen(times)
    if doses := setup.doses:
        regimen = DosingRegimen(times, doses.days, list(doses.by_day.values()), doses.compartment)
    states = _solve_or_reject(config, model, setup.refine, params, regimen)
    columns = {
        f"{name}{list(index) or ''}": states[name][:, *index]
        for name in model.compute_initial_state(params)
        for index in np.ndindex(states[name].shape[1:])
    }
    series = pd.DataFrame({"time": times, **columns})
    return Simulation(model, params, series, dict.fromkeys(columns, ""), "days")


def _solve_or_reject(
    config: Config, model: Any, refine: float, params: Params, design: Any
) -> dict[str, Any]:
    if refine != 1:
        model = dataclasses.replace(model, refine=refine)
    return common.run_solver(config, type(model).compute_solution, model, params, design)
