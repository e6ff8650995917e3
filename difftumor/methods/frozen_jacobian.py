"""NUTS with a model's Jacobian at the mode, and its exact values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from difftumor.core.fit import Fit
from difftumor.core.model import Model, Parameter, Params
from difftumor.core.problem import Problem
from difftumor.methods.entry import inference_method
from difftumor.methods.gauss_newton import TangentModel, compute_sensitivities
from difftumor.methods.hamiltonian import nuts


class FrozenJacobian(Model):
    """A model with its exact values, and in place of its derivatives those at one point.

    A gradient then costs one plain solve. HMC and NUTS stay exact with it, since a leapfrog step
    under any force is reversible and keeps volume, and the values decide what is accepted. They
    stay efficient while the model is nearly linear across the posterior.
    """

    model: Model
    jacobian: dict[str, Array]

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return self.model.parameters

    def __call__(self, params: Params, design: Any) -> Array:
        predicted = self.model(jax.lax.stop_gradient(params), design)
        return TangentModel(predicted, self.jacobian, {}, self.model.name)(params, design)


@inference_method
def frozen_jacobian_nuts(problem: Problem, *, start: Fit, seed: int = 0) -> Fit:
    """`nuts` with the Jacobian at the estimate of `start`, and the covariance of its draws.

    It fails early if the model is far from linear, where a full warm-up would not help.
    """
    rows = {name: np.asarray(value)[None] for name, value in start.estimate.items()}
    jacobian = {name: x[0] for name, x in compute_sensitivities(problem, rows)[1].items()}
    frozen = eqx.tree_at(lambda p: p.model, problem, FrozenJacobian(problem.model, jacobian))
    fit = nuts(frozen, seed=seed, start=start, retune=False, starts=0)
    return dataclasses.replace(fit, problem=problem)
