"""Endothelial tip cells: agents in an array of fixed size, which sprout, migrate, branch and join.

Their moves are discrete, so gradients take the vessels that they leave as given.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from difftumor.core.model import Params
from difftumor.equations.solvers.grid import Field, Grid
from difftumor.equations.solvers.loops import scan

_PARENT, _NONE = -1.0, 0.0  # owners of a cell; each tip that ever lived has an identifier from 1
_TURNING_LENGTH = 0.4  # over which a tip aligns with the gradient
_FREE_LENGTH = 0.4  # that a new tip travels before it can join a vessel
_MATRIX_DRAG = 0.5  # the fraction of its speed that a tip loses in intact matrix
_MAX_NECROTIC_FRACTION = 0.25  # A tip stops in a cell with more.
_MAX_SUBSTEP = 0.05  # A substep has at most one sprout and one branch.
_SUBSTEP_COUNT = 2


class Tips(NamedTuple):
    """The agents, and the network that they have laid. Positions count cells of the grid."""

    position: Float[Array, "tips axes"]
    heading: Float[Array, "tips axes"]
    length: Float[Array, " tips"]
    identifier: Float[Array, " tips"]  # 0 in a free slot
    owner: Field
    sprouts: Float[Array, ""]
    branches: Float[Array, ""]
    joins: Float[Array, ""]
    step_count: Float[Array, ""]

    @classmethod
    def build(cls, grid: Grid, endothelium: Field, capacity: int) -> Tips:
        """`capacity` free slots, and the parent vessels."""
        vectors, scalars = jnp.zeros((capacity, grid.ndim)), jnp.zeros(capacity)
        owner = jnp.where(endothelium > 0.5, _PARENT, _NONE).astype(float)
        return cls(vectors, vectors, scalars, scalars, owner, *jnp.zeros(4))

    @property
    def is_alive(self) -> Bool[Array, " tips"]:
        return self.identifier > 0


def compute_step_rate(grid: Grid, params: Params) -> Array:
    """The steps per unit of time at which no tip travels more than half a cell a substep."""
    return (
        jnp.maximum(2 * params["tip_speed"] / min(grid.spacing), 1 / _MAX_SUBSTEP) / _SUBSTEP_COUNT
    )


def advance_tips(
    grid: Grid, tips: Tips, params: Params, fields: Sequence[Field], step: Array, key: PRNGKeyArray
) -> Tips:
    """One step, no longer than 1 / `compute_step_rate`.

    Args:
        fields: The angiogenic factor, the matrix, and the necrotic fraction, which stops a tip.
        key: The same in all steps of a solve.
    """
    tips, params, fields, step = lax.stop_gradient((tips, dict(params), fields, step))
    factor, matrix, necrotic = fields
    substep = step / _SUBSTEP_COUNT

    def run_substep(tips: Tips, keys: Array) -> tuple[Tips, None]:
        move_key, sprout_key, branch_key = keys
        tips = _move_tips(grid, tips, params, factor, matrix, substep, move_key)
        tips = _resolve_collisions(grid, tips, necrotic)
        tips = _add_sprout(grid, tips, params, factor, substep, sprout_key)
        return _add_branch(tips, params, substep, branch_key), None

    step_key = jax.random.fold_in(key, tips.step_count.astype(jnp.uint32))
    tips = scan(run_substep, tips, jax.random.split(step_key, (_SUBSTEP_COUNT, 3)))[0]
    return tips._replace(step_count=tips.step_count + 1)


def _find_cells(grid: Grid, position: Array) -> tuple[Array, Array]:
    """The index in a field of each position's cell, and whether the position is in the grid."""
    indices = jnp.round(position).astype(int)
    clipped = jnp.clip(indices, 0, np.array(grid.shape) - 1)
    return clipped @ np.array(grid.strides), jnp.all(indices == clipped, axis=1)


def _normalize_vectors(vectors: Array) -> Array:
    return vectors / (jnp.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-15)


def _move_tips(
    grid: Grid, tips: Tips, params: Params, factor: Field, matrix: Field, step: Array, key: Array
) -> Tips:
    """A persistent random walk that turns up the gradient of `factor`."""
    cell, spacing = _find_cells(grid, tips.position)[0], np.array(grid.spacing)
    differences = [
        sum(
            side
            * faces[cell + min(side, 0) * stride]
            * (factor[cell + side * stride] - factor[cell])
            for side in (1, -1)
        )
        for faces, stride in zip(grid.open_faces, grid.strides, strict=True)
    ]
    direction = _normalize_vectors(jnp.stack(differences, 1) / spacing)
    distance = tips.is_alive * step * params["tip_speed"] * (1 - _MATRIX_DRAG * matrix[cell])
    turn = distance[:, None] / _TURNING_LENGTH
    noise = params["tip_wander"] * jnp.sqrt(turn) * jax.random.normal(key, tips.heading.shape)
    heading = _normalize_vectors(tips.heading + turn * direction + noise)
    position = tips.position + distance[:, None] * heading / spacing
    return tips._replace(position=position, heading=heading, length=tips.length + distance)


def _resolve_collisions(grid: Grid, tips: Tips, necrotic: Field) -> Tips:
    """Tips stop at a wall or necrosis, or join another's vessel; the others claim their cells."""
    cell, is_inside = _find_cells(grid, tips.position)
    is_free = tips.is_alive & is_inside & (necrotic[cell] < _MAX_NECROTIC_FRACTION)
    owner = tips.owner[cell]
    is_foreign = (owner != _NONE) & (owner != tips.identifier)
    is_joining = is_free & is_foreign & (tips.length > _FREE_LENGTH)
    claims = jnp.where(is_free & (owner == _NONE), cell, tips.owner.size)
    return tips._replace(
        owner=tips.owner.at[claims].max(tips.identifier, mode="drop"),
        identifier=jnp.where(is_free & ~is_joining, tips.identifier, 0),
        joins=tips.joins + is_joining.sum(),
    )


def _add_sprout(
    grid: Grid, tips: Tips, params: Params, factor: Field, step: Array, key: Array
) -> Tips:
    """A new tip on a vessel where the factor passes its threshold, unless a tip is close by."""
    site_key, birth_key = jax.random.split(key)
    sites = jnp.cumsum((tips.owner != _NONE) & (factor > params["angiogenic_threshold"]))
    cell = jnp.searchsorted(sites, jax.random.uniform(site_key) * sites[-1], "right")
    position = jnp.stack(jnp.unravel_index(cell, grid.shape)).astype(float)
    distances = jnp.linalg.norm((tips.position - position) * np.array(grid.spacing), axis=1)
    vessel_length = sites[-1] * math.prod(grid.spacing) ** (1 / grid.ndim)
    is_born = jax.random.uniform(birth_key) < params["sprouting_rate"] * vessel_length * step
    is_born &= ~jnp.any(tips.is_alive & (distances < params["tip_spacing"])) & ~tips.is_alive.all()
    tips = _insert_tip(tips, is_born, position, jnp.zeros(grid.ndim))
    return tips._replace(sprouts=tips.sprouts + is_born)


def _add_branch(tips: Tips, params: Params, step: Array, key: Array) -> Tips:
    """A tip that has traveled twice `_FREE_LENGTH` splits; the new one starts at a right angle."""
    birth_key, side_key = jax.random.split(key)
    probability = params["branching_rate"] * step
    is_splitting = jax.random.uniform(birth_key, tips.length.shape) < probability
    is_splitting &= tips.is_alive & (tips.length > 2 * _FREE_LENGTH)
    parent, is_born = is_splitting.argmax(), is_splitting.any() & ~tips.is_alive.all()
    heading, side = tips.heading[parent], jax.random.normal(side_key, tips.heading.shape[1:])
    normal = _normalize_vectors(side - (side @ heading) * heading)
    tips = tips._replace(length=tips.length.at[parent].multiply(~is_born))
    tips = _insert_tip(tips, is_born, tips.position[parent], normal)
    return tips._replace(branches=tips.branches + is_born)


def _insert_tip(tips: Tips, is_born: Array, position: Array, heading: Array) -> Tips:
    slot = jnp.where(is_born, tips.is_alive.argmin(), len(tips.identifier))
    return tips._replace(
        position=tips.position.at[slot].set(position, mode="drop"),
        heading=tips.heading.at[slot].set(heading, mode="drop"),
        length=tips.length.at[slot].set(0, mode="drop"),
        identifier=tips.identifier.at[slot].set(tips.sprouts + tips.branches + 1, mode="drop"),
    )
