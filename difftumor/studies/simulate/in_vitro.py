"""The models of cells in a box: the mixture, haptotaxis and Fisher's equation."""

from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeFloat, PositiveFloat

from difftumor.equations.pde import PDE
from difftumor.equations.solvers.grid import require_memory
from difftumor.io.configs import Config, Keys
from difftumor.io.parameter_values import read_parameter_values
from difftumor.models.invasion import Assay, Fisher, Haptotaxis, paper_start
from difftumor.models.mixture import Microenvironment, Mixture
from difftumor.studies.simulate import common
from difftumor.studies.simulate.common import Fields, Lengths, Refine, Shape, Simulation

_MEMORY_HINT = "Use a smaller `domain.shape`, or fewer `time.reports`."


class Box(Keys):
    shape: Shape
    spacing: Lengths


class Ball(Keys):
    radius: PositiveFloat = 0.6


class Scratch(Keys):
    """Cells at `density`, but for a gap across the middle of the first axis."""

    density: PositiveFloat
    gap: NonNegativeFloat


class BoxSetup(common.Setup):
    domain: Box
    refine: Refine = 1.0


class MixtureSetup(BoxSetup):
    start: Ball = Ball()
    tip_cells: int = Field(128, ge=0, le=10_000)
    switch_width: PositiveFloat = 0.02


class FisherSetup(BoxSetup):
    start: Scratch


def simulate_mixture(config: Config, seed: int) -> Simulation:
    setup = config.checked(MixtureSetup)
    model = Mixture(setup.tip_cells, setup.switch_width, setup.refine)
    params = read_parameter_values(config, setup.parameters, model)
    times, spacing = setup.time.times, _validate_spacing(config, setup, 60, 16)
    design = Microenvironment.between_vessels(
        setup.domain.shape, times, spacing=spacing, radius=setup.start.radius, seed=seed
    )
    species, counts = common.run_solver(config, Mixture.history, model, params, design)
    images = {"tumor": species.tumor, **species._asdict()}
    totals = _integrate_fields(images, spacing) | counts
    displayed = "tumor", "hypoxic", "necrotic", "endothelium", "nutrient", "tip_cells"
    units = {name: "count" if name in counts else "dimensionless" for name in displayed}
    series = pd.DataFrame({"time": times, **totals})
    return Simulation(model, params, series, units, "dimensionless", Fields(images, spacing))


def simulate_haptotaxis(config: Config, seed: int) -> Simulation:
    setup = config.checked(BoxSetup)
    model = Haptotaxis(decay="beta" in setup.parameters, refine=setup.refine)
    return _simulate_assay(config, setup, model, paper_start, "dimensionless", "")


def simulate_fisher(config: Config, seed: int) -> Simulation:
    setup = config.checked(FisherSetup)
    middle = setup.domain.shape[0] * setup.domain.spacing[0] / 2
    if setup.start.gap >= 2 * middle:
        raise config.refusal("start.gap", f"leaves no cells. Make it less than {2 * middle:g} µm.")

    def build_scratch(points: np.ndarray) -> dict[str, np.ndarray]:
        inward = (abs(points[..., 0] - middle) - setup.start.gap / 2) / setup.domain.spacing[0]
        return {"density": setup.start.density * np.clip(inward + 0.5, 0, 1)}

    return _simulate_assay(config, setup, Fisher(refine=setup.refine), build_scratch, "h", "µm")


def _simulate_assay(
    config: Config, setup: BoxSetup, model: PDE, start: Any, time_unit: str, length_unit: str
) -> Simulation:
    params = read_parameter_values(config, setup.parameters, model)
    times, shape, spacing = (
        setup.time.times,
        setup.domain.shape,
        _validate_spacing(config, setup, 80, 6),
    )
    box = [(0.0, n * step) for n, step in zip(shape, spacing, strict=True)]
    assay = Assay(times, start=start, box=box, cells=shape)
    states = common.run_solver(config, PDE.compute_solution, model, params, assay)
    images = {name: states[name] for name in model.species}  # `jit` sorts the keys
    series = pd.DataFrame({"time": times, **_integrate_fields(images, spacing)})
    unit = ("cells/µm", "cells", "cells·µm")[len(shape) - 1] if length_unit else "dimensionless"
    fields = Fields(images, spacing, length_unit, [step / 2 for step in spacing])
    return Simulation(model, params, series, dict.fromkeys(images, unit), time_unit, fields)


def _validate_spacing(
    config: Config, setup: BoxSetup, to_solve: int, per_report: int
) -> list[float]:
    """One per axis, once the box is known to fit in memory with so many fields."""
    require_memory(setup.domain.shape, to_solve + per_report * len(setup.time.times), _MEMORY_HINT)
    domain = setup.domain
    return common.broadcast_to_axes(config, "domain.spacing", domain.spacing, len(domain.shape))


def _integrate_fields(images: dict[str, np.ndarray], spacing: list[float]) -> dict[str, np.ndarray]:
    return {
        n: stack.reshape(len(stack), -1).sum(1) * np.prod(spacing) for n, stack in images.items()
    }
