"""What every model is: a pure function of named parameters and a design."""

import abc
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    ImproperUniform,
    Independent,
    LogNormal,
    MaskedDistribution,
    Normal,
)
from scipy import special

from difftumor.core.trees import ravel_leaves
from difftumor.errors import InputError

type Params = Mapping[str, Any]
type Priors = Mapping[str, Distribution]

_NEGLIGIBLE_TAIL = 1e-6


class Parameter(NamedTuple):
    """A parameter's default prior, which also gives its shape, and its unit.

    `possible` holds the ends of the range in which the model makes sense. No prior may pass them.

    With `like`, the model receives an array of that shape, or a pytree of that structure, such as
    an `equinox.nn.MLP`. A scalar prior then applies to each entry of each floating-point leaf; the
    other leaves are constants. A Fit holds a pytree as one vector: see `Problem.unflatten`.
    """

    prior: Distribution
    unit: str = ""
    possible: tuple[float, float] = (-np.inf, np.inf)
    like: PyTree = None

    def check(self, name: str, chosen: Any) -> None:
        """Refuse a prior or a value that passes the ends of `possible`."""
        if self.possible == (-np.inf, np.inf) or any(
            isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(chosen)
        ):
            return
        if isinstance(chosen, Distribution):
            chosen = _compute_range(chosen)
        elif self.like is not None:
            chosen = ravel_leaves(eqx.filter(chosen, eqx.is_array_like))
        if not self.possible[0] <= np.min(chosen) <= np.max(chosen) <= self.possible[1]:
            raise InputError(
                f"{name} must stay between {self.possible[0]:g} and {self.possible[1]:g}, but "
                f"reaches from {np.min(chosen):.4g} to {np.max(chosen):.4g}."
            )


class Model(eqx.Module):
    """A pure function `model(params, design)` that declares its `parameters`.

    `params` maps each parameter's name to its value. `design` is all else that the model needs,
    such as times, doses or a grid. A solve that fails returns NaN.
    """

    if TYPE_CHECKING:  # type checkers would take it for an argument of the constructor
        parameters: ClassVar[Mapping[str, Parameter]]
    else:
        parameters: eqx.AbstractVar[Mapping[str, Parameter]]

    @abc.abstractmethod
    def __call__(self, params: Params, design: Any) -> PyTree[Array]:
        """Predict what is measured, without noise."""

    @property
    def name(self) -> str:
        """How tables and plots call this model."""
        return type(self).__name__

    @property
    def discontinuous_in(self) -> tuple[str, ...]:
        """The parameters in which the prediction jumps. Gradient methods need them fixed."""
        return ()

    @property
    def jump_remedy(self) -> str:
        """What a gradient method's refusal advises, to be rid of the jumps."""
        return "Fix their values"

    def for_priors(self, priors: Priors) -> Self:
        """This model with numerical settings, such as step counts, that are safe over `priors`."""
        return self

    def compute_status(self, params: Params, design: Any) -> eqx.Enumeration | None:
        """Solve, and return why the solve failed, or an item with an empty message on success.

        Methods call it under `jit`, only where a solve has failed, to count failures by cause.
        """
        return None

    def list_warnings(self, params: Params, design: Any) -> tuple[str, ...]:
        """Return messages for `Fit.warnings` about the solution at the fitted `params`.

        A method calls it outside `jit`, once for each data set, at the median of the Fit's samples.
        """
        return ()


def bounds(prior: Distribution) -> tuple[Any, Any] | None:
    """Return the lower and upper bound of a prior's support, if it has both."""
    lower, upper = get_support_bounds(prior)
    return None if lower is None or upper is None else (lower, upper)


def get_support_bounds(prior: Distribution) -> tuple[Any, Any]:
    """Return the lower and upper bound of a prior's support, with None for an open side."""
    support = getattr(prior.support, "base_constraint", prior.support)
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def quantiles(prior: Distribution, shares: np.ndarray) -> np.ndarray:
    """The prior's quantiles, one row per share."""
    if type(prior) in (Normal, LogNormal):  # NumPyro's formula runs as a hundred eager operations.
        loc, scale = (np.broadcast_to(vars(prior)[x], prior.shape()) for x in ("loc", "scale"))
        values = loc + np.multiply.outer(special.ndtri(shares), scale)
        return values if type(prior) is Normal else np.exp(values)
    try:
        values = prior.icdf(jnp.asarray(shares).reshape(-1, *(1,) * len(prior.shape())))
        return np.broadcast_to(values, (len(shares), *prior.shape()))
    except NotImplementedError, ImportError:  # NumPyro has no formula for some priors
        return np.quantile(prior.sample(jax.random.key(0), (2**16,)), shares, axis=0)


def is_improper(prior: Distribution) -> bool:
    """Whether `prior` is flat without a normalising constant, so that it cannot be sampled."""
    if isinstance(prior, Independent | ExpandedDistribution):
        return is_improper(prior.base_dist)
    return isinstance(prior, ImproperUniform | MaskedDistribution)


def _compute_range(prior: Distribution) -> Any:
    """Return the bounds of the support, or else the quantiles that omit negligible tails."""
    if is_improper(prior):
        lower, upper = get_support_bounds(prior)
        return np.broadcast_arrays(
            -np.inf if lower is None else lower, np.inf if upper is None else upper
        )
    return bounds(prior) or quantiles(prior, np.array([_NEGLIGIBLE_TAIL, 1 - _NEGLIGIBLE_TAIL]))
