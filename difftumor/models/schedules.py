"""The outcome of radiotherapy schedules under posterior draws, and the objective of a plan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from difftumor.core.model import Params
from difftumor.models.radiotherapy import Course, Radiotherapy, biologically_effective_dose
from difftumor.models.scans import Scans


class DosePlan(NamedTuple):
    """A course whose `is_free` fractions are optimised, under `draws` of the model's parameters.

    Attributes:
        alpha_beta: The tumor's α/β to assume, in Gy. See `convert_doses` for `reference_dose`.
    """

    course: Course
    is_free: Any
    draws: Params
    alpha_beta: Any
    reference_dose: Any
    normal_alpha_beta: Any


def compute_doses(beds: Any, alpha_beta: Any) -> Any:
    """Invert `biologically_effective_dose`."""
    return beds / (0.5 + (0.25 + beds / alpha_beta) ** 0.5)


def convert_doses(doses: Any, alpha_beta: Any, model: Radiotherapy, reference_dose: Any) -> Any:
    """Return the doses that have, under `model`, the effect of `doses` at another `alpha_beta`.

    α is rescaled so that a fraction of `reference_dose`, whose effect the data show, keeps it.
    """
    fitted, assumed = (
        biologically_effective_dose(reference_dose, x) for x in (model.alpha_beta, alpha_beta)
    )
    beds = biologically_effective_dose(doses, alpha_beta) * fitted / assumed
    return compute_doses(beds, model.alpha_beta)


def compute_log10_living(params: Params, model: Any, design: Scans) -> Array:
    """Return log₁₀ of the living volume at each scan, under a ScanModel of Radiotherapy."""
    params = model.get_curve_parameters(params, design)
    return jnp.log10(model.curve.volumes(params, design.course)[0])


def compute_plan_cost(beds: Array, plan: DosePlan, model: Radiotherapy) -> Array:
    """Return the mean log₁₀ living volume when the free fractions give normal tissue `beds`."""
    doses = jnp.where(plan.is_free, compute_doses(beds, plan.normal_alpha_beta), plan.course.doses)
    doses = convert_doses(doses, plan.alpha_beta, model, plan.reference_dose)
    course = plan.course._replace(doses=doses)
    return jnp.log10(jax.vmap(lambda params: model.volumes(params, course)[0])(plan.draws)).mean()
