"""Cropping a large scenario to the region that its tumor can reach."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from difftumor.core.model import Params
from difftumor.equations.pde import PDE
from difftumor.equations.solvers.grid import bounding_box
from difftumor.models.scenario import MAX_RIM_FRACTION, Scenario

_PILOT_CELLS = 2**17


def crop_to_reach(model: PDE, params: Params, design: Scenario) -> Scenario:
    """Crop `design` to where a solve on larger voxels finds the model's first species."""
    grid = design.grid
    if grid.inside.size <= 2 * _PILOT_CELLS:
        return design
    pilot_spacing = (np.prod(grid.spacing) * grid.inside.size / _PILOT_CELLS) ** (1 / grid.ndim)
    factors = np.maximum(np.round(pilot_spacing / np.array(grid.spacing)), 1).astype(int).tolist()
    pilot = design.coarsened(factors)
    largest = {name: jnp.max(jnp.asarray(value, float)) for name, value in params.items()}
    images = eqx.filter_jit(PDE.compute_solution)(model, largest, pilot).states[model.species[0]]
    is_reached = ~(np.asarray(images).max(0) < MAX_RIM_FRACTION / 2)
    is_reached |= np.asarray(pilot.grid.to_image(pilot.start) > 0)
    if not is_reached.any():
        return design
    axes = zip(bounding_box(is_reached, 1), factors, grid.box, strict=True)
    return design.cropped(
        [slice(part.start * n + first, part.stop * n + first) for part, n, (first, _) in axes]
    )
