"""Radiotherapy and chemotherapy of a tumor in space.

A fraction of d Gy leaves exp(−αd(1 + d/(α/β))) of the cells in a voxel. A drug dose adds a kill
rate that halves with each half-life.
"""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float

from difftumor.core.model import Params
from difftumor.errors import InputError
from difftumor.models.radiotherapy import biologically_effective_dose

type DosesByDay = Mapping[float, ArrayLike] | tuple[ArrayLike, ArrayLike]


class Doses(eqx.Module):
    """An amount on each of some days. Gradients reach both."""

    days: Float[Array, " doses"]
    amounts: Float[Array, " doses"]

    def __init__(self, name: str, doses: DosesByDay) -> None:
        if not isinstance(doses, Mapping) and not (isinstance(doses, tuple) and len(doses) == 2):
            raise InputError(f"`{name}` must be a dict of doses by day, or a tuple (days, doses).")
        days, amounts = (list(doses), list(doses.values())) if isinstance(doses, Mapping) else doses
        self.days, amounts = jnp.array(days, float, ndmin=1), jnp.array(amounts, float)
        if self.days.ndim > 1 or amounts.shape not in ((), self.days.shape):
            raise InputError(
                f"`{name}` has days of shape {self.days.shape}, doses {amounts.shape}."
            )
        self.amounts = jnp.broadcast_to(amounts, self.days.shape)
        for values in self.days, self.amounts:
            if not isinstance(values, Tracer) and not np.all(np.isfinite(values) & (values >= 0)):
                raise InputError(f"`{name}` has a negative or missing day or dose. Use 0 or more.")


def compute_survival(params: Params, dose: Array) -> Array:
    """The fraction of cells that survive one fraction of radiotherapy."""
    effective = biologically_effective_dose(dose, params["alpha_beta"])
    return jnp.exp(-params["radiosensitivity"] * effective)


def compute_drug_exposure(params: Params, doses: Doses, t: Array, interval_start: Array) -> Array:
    """The integral of the drug's kill rate up to `t`, from the doses up to `interval_start`."""
    lifetime = params["drug_half_life"] / np.log(2).item()
    elapsed = jnp.where(doses.days <= interval_start, t - doses.days, 0)
    return -params["drug_kill_rate"] * lifetime * (doses.amounts @ jnp.expm1(-elapsed / lifetime))


def check_responds(model: Any, fractions: Doses | None, drug_doses: Doses | None) -> None:
    """Reject a PDE that lacks the species or the parameters on which a treatment acts."""
    if not (fractions or drug_doses):
        return
    if not (model.treated_species and set(model.treated_species) <= set(model.species)):
        raise InputError(
            f"The scenario has treatment, so {model.name}.treated_species must name some of "
            f"{tuple(model.species)}; got {model.treated_species!r}."
        )
    required = ["radiosensitivity", "alpha_beta"] if fractions else []
    required += ["drug_kill_rate", "drug_half_life"] if drug_doses else []
    if missing := [name for name in required if name not in model.parameters]:
        raise InputError(
            f"The scenario's treatment needs {model.name} to declare {', '.join(missing)}. "
            "Make a Glioma with radiotherapy=True or chemotherapy=True."
        )
