"""A Problem joins a model, priors, a noise model and data. Every method takes one."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree
from numpyro.distributions import Delta, Distribution, biject_to

from difftumor.core.arrays import are_equal, convert_lists, copy_arrays, replace_fields
from difftumor.core.model import Model, Params, is_improper
from difftumor.core.noise import Noise
from difftumor.core.observations import (
    ObservedLeaf,
    convert_observations,
    get_noise_models,
    get_noise_parameters,
    list_setting_shapes,
    pair_leaves,
    simulate_leaves,
)
from difftumor.core.priors import build_transform, expand_prior, validate_prior
from difftumor.core.runtime import configure_once
from difftumor.core.trees import TreeLayout, join_key, sum_leaves, unflatten_parameters
from difftumor.errors import InputError


class Problem(eqx.Module):
    """An inference problem. Data are pytree leaves: new data of the same shape do not recompile.

    Args:
        model: What predicts the measurements.
        design: The model's second argument.
        observed: The measurements, an array or a pytree of arrays like the prediction. NaN or a
            mask marks a missing one.
        noise: How measurements scatter around the prediction: one noise model, or a pytree with
            one for each leaf of `observed`.
        priors: Replacements for default priors. A value fixes its parameter.
    """

    model: Model
    design: Any
    observed: PyTree[Array]
    noise: PyTree[Noise]
    priors: dict[str, Distribution]
    fixed: dict[str, Array]
    # Of the parameters that are pytrees. `priors` and `fixed` hold their vectors.
    layouts: dict[str, TreeLayout]
    earlier: "Problem | None"  # Equinox evaluates field annotations at class creation.
    names: tuple[str, ...] = eqx.field(static=True)
    # For each parameter of `noise`, its name there and its name in the problem.
    noise_names: tuple[tuple[str, str], ...] = eqx.field(static=True)

    def __init__(
        self,
        model: Model,
        design: Any,
        observed: PyTree[ArrayLike],
        noise: PyTree[Noise],
        priors: Mapping[str, Distribution | PyTree[ArrayLike]] | None = None,
    ) -> None:
        configure_once()
        declared = {**model.parameters, **get_noise_parameters(noise)}
        if unknown := sorted(set(priors or {}) - set(declared)):
            raise InputError(
                f"{model.name} has no parameter {unknown[0]!r}. It has: {', '.join(declared)}."
            )
        selected: dict[str, Any] = {name: parameter.prior for name, parameter in declared.items()}
        selected |= priors or {}
        selected = {n: validate_prior(n, copy_arrays(prior)) for n, prior in selected.items()}
        self.layouts = {}
        for name, parameter in declared.items():
            if parameter.like is not None:
                selected[name], layout = expand_prior(name, selected[name], parameter.like)
                self.layouts |= {} if layout is None else {name: layout}
            elif isinstance(selected[name], Mapping | eqx.Module):
                raise InputError(
                    f"The value of {name} is a pytree. Declare its Parameter's `like`."
                )
        for name in priors or {}:
            declared[name].check(name, selected[name])
        self.priors = {n: p for n, p in selected.items() if isinstance(p, Distribution)}
        self.fixed = {n: jnp.asarray(selected[n], float) for n in selected if n not in self.priors}
        self.names = tuple(self.priors)
        if not self.names:
            raise InputError(f"Every parameter of {model.name} is fixed. Give one a prior.")
        points = {name: Delta(value) for name, value in self.fixed.items()}
        self.model = copy_arrays(model.for_priors(self.priors | points))
        self.design, self.noise = copy_arrays((design, convert_lists(noise)))
        self.observed = convert_observations(observed, noise)
        self.noise_names = tuple((name, name) for name in get_noise_parameters(noise))
        self.earlier = None

    def then(
        self, design: Any, observed: PyTree[ArrayLike], noise: PyTree[Noise] = None
    ) -> Problem:
        """This problem with further data, which have their own design; the likelihoods multiply.

        Without `noise` they have the noise of the newest data. An estimated noise setting is
        shared with earlier data that have the same kind of noise and the same prior for it.
        Otherwise it is a new parameter, named with the data set's number, such as `noise_sd_2`.
        """
        design, noise = copy_arrays((design, convert_lists(noise)))
        priors, noise_names = dict(self.priors), self.noise_names
        if noise is None:
            if any(model.is_dependent for model in get_noise_models(self.noise).values()):
                raise InputError(
                    "The errors are dependent, so further data of the same series belong in one "
                    "Problem with the earlier data. For an independent series, pass `noise`."
                )
            self.check_noise_applies_to(design)
            noise = self.noise
        else:
            noise_names = tuple(
                (join_key(name, key), self._name_noise_parameter(key, model, name))
                for key, model in get_noise_models(noise).items()
                for name in model.parameters
            )
            for name, problem_name in noise_names:
                if problem_name not in self.priors | self.fixed:
                    prior = get_noise_parameters(noise)[name].prior
                    priors[problem_name] = validate_prior(problem_name, prior)
        names = (*self.names, *(name for name in priors if name not in self.names))
        fields = {
            "design": design,
            "observed": convert_observations(observed, noise),
            "noise": noise,
        }
        fields |= {"priors": priors, "names": names, "noise_names": noise_names, "earlier": self}
        return replace_fields(self, **fields)

    def _name_noise_parameter(self, key: str, noise: Noise, name: str) -> str:
        for dataset in self.datasets:
            previous: Any = get_noise_models(dataset.noise).get(key)
            if type(previous) is type(noise) and are_equal(
                previous.parameters.get(name), noise.parameters[name]
            ):
                return dict(dataset.noise_names)[join_key(name, key)]
        return join_key(f"{name}_{len(self.datasets) + 1}", key)

    def check_noise_applies_to(self, design: Any) -> None:
        """Reject another design if the noise has a setting for each of this design's values."""
        if not list_setting_shapes(self.noise) or are_equal(design, self.design):
            return

        def check_leaves() -> None:
            params = self.constrain(jnp.zeros(self.dimension))
            for leaf in self.pair_leaves(params, self.predict(params, design), design):
                if shape := leaf.find_incompatible_setting():
                    location = f" for {leaf.key!r}" if leaf.key else ""
                    raise InputError(
                        f"The noise{location} has settings of shape {shape} for the measurements "
                        "of its design, so it does not apply to another. Give `then` or `update` "
                        "the new data's `noise`, or predict with noise=False."
                    )

        jax.eval_shape(check_leaves)

    @property
    def datasets(self) -> list[Problem]:
        """The problem as it stood after each data set was added, oldest first."""
        return [self] if self.earlier is None else [*self.earlier.datasets, self]

    def observing(self, observed: PyTree[ArrayLike]) -> Problem:
        """This problem with other measurements in place of its own."""
        observed = convert_observations(observed, self.noise)
        return eqx.tree_at(lambda problem: problem.observed, self, observed)

    @property
    def labels(self) -> list[str]:
        """A name for each number among the free parameters: `rate`, `rate[2]` or `net.bias[0]`."""
        return [label for name in self.names for label in self.list_labels(name)]

    def list_labels(self, name: str) -> list[str]:
        """The `labels` of one free parameter."""
        layout = self.layouts.get(name)
        return [
            f"{join_key(name, key)}{list(index) or ''}"
            for key, shape in (
                [("", self.priors[name].shape())] if layout is None else layout.shapes
            )
            for index in np.ndindex(shape)
        ]

    @property
    def units(self) -> dict[str, str]:
        """The unit of each free parameter."""
        declared = {**self.model.parameters, **get_noise_parameters(self.noise)}
        return {name: declared[name].unit if name in declared else "" for name in self.names}

    @property
    def is_proper(self) -> bool:
        """Whether all priors can be sampled, so that the evidence exists."""
        return not any(map(is_improper, self.priors.values()))

    @property
    def observation_count(self) -> int:
        """How many measurements the likelihood holds."""
        return int(np.sum(~np.isnan(self.all_observations)))

    @property
    def all_observations(self) -> np.ndarray:
        """The measurements of all data sets as one vector, oldest first; NaN if missing."""
        leaves = jax.tree.leaves([dataset.observed for dataset in self.datasets])
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    def get_axis_labels(self, name: str) -> dict[str, list[Any]]:
        """Return the names and the labels of the axes of a free parameter, if it has any."""
        return {}

    def has_natural_bounds(self, name: str) -> bool:
        """Whether the bounds of a prior hold by definition, so that contact is no warning."""
        return False

    def require_proper_priors(self) -> None:
        """Reject a method that draws from the priors, if one is improper."""
        if improper := [name for name in self.names if is_improper(self.priors[name])]:
            raise InputError(
                f"The prior of {improper[0]} is improper, so it has no draws and no evidence. "
                "Give it a proper prior."
            )

    def require_gradients(self, method: str) -> None:
        """Refuse a method that follows gradients, which do not see a jump."""
        if jumps := [name for name in self.model.discontinuous_in if name in self.names]:
            listed = ", ".join(jumps) if len(jumps) < 6 else f"{jumps[0]} and {len(jumps) - 1} more"
            raise InputError(
                f"{method} follows gradients, but {self.model.name} jumps with {listed}. "
                f"{self.model.jump_remedy}, or use `smc` or `abc_smc`."
            )

    def unflatten(self, params: Params) -> dict[str, Any]:
        """Restore the pytrees in `params`, such as a Fit's `estimate` or `draws`, from vectors."""
        return unflatten_parameters(self.layouts, params)

    def _flatten(self, name: str, value: Any) -> Any:
        return self.layouts[name].flatten(value) if name in self.layouts else value

    def complete_parameters(self, params: Params) -> dict[str, Any]:
        """`params` as the model receives them: with the fixed ones, and with pytrees restored."""
        return self.unflatten({**self.fixed, **params})

    def predict(self, params: Params, design: Any = None) -> Any:
        """The model's prediction, without noise, for the problem's design or another."""
        design = self.design if design is None else design
        return self.model(self.complete_parameters(params), design)

    def measurement(self, params: Params, design: Any = None) -> PyTree[Distribution]:
        """The distribution of the measurements, for each leaf of `observed`."""
        return self.apply_noise(params, self.predict(params, design), design)

    def apply_noise(
        self, params: Params, predicted: Any, design: Any = None
    ) -> PyTree[Distribution]:
        """The distribution of the newest measurements around a prediction."""
        leaves = self.pair_leaves(params, predicted, design)
        return jax.tree.structure(self.observed).unflatten(x.build_distribution() for x in leaves)

    def pair_leaves(self, params: Params, predicted: Any, design: Any = None) -> list[ObservedLeaf]:
        """Each array of the newest measurements, with its prediction and noise."""
        params = self.complete_parameters(params)
        params |= {name: params[problem_name] for name, problem_name in self.noise_names}
        design = self.design if design is None else design
        return pair_leaves(self.model.name, self.observed, predicted, self.noise, params, design)

    def predict_datasets(self, position: Float[Array, " dimension"]) -> list[Any]:
        """The prediction for each data set at a position."""
        return [dataset.predict(self.constrain(position)) for dataset in self.datasets]

    def list_other_parts(self) -> list[Any]:
        """The fields whose code `predict_datasets` does not cover."""
        return [self.noise, self.priors, self.earlier]

    def simulate(self, key: PRNGKeyArray, params: Params, design: Any = None) -> PyTree[Array]:
        """Simulated measurements."""
        leaves = self.pair_leaves(params, self.predict(params, design), design)
        return jax.tree.structure(self.observed).unflatten(simulate_leaves(key, leaves))

    def forecast(self, key: PRNGKeyArray, params: Params, design: Any = None) -> PyTree[Array]:
        """Like `simulate`, but errors that are correlated in time continue the observed ones."""
        if not any(model.is_dependent for model in get_noise_models(self.noise).values()):
            return self.simulate(key, params, design)
        earlier = self.pair_leaves(params, self.predict(params))
        leaves = earlier
        if design is not None:
            leaves = self.pair_leaves(params, self.predict(params, design), design)
        keys = jax.random.split(key, len(leaves))
        values = map(ObservedLeaf.forecast, leaves, keys, earlier, strict=True)
        return jax.tree.structure(self.observed).unflatten(values)

    def sample_prior(self, key: PRNGKeyArray) -> dict[str, Array]:
        """One draw of the free parameters."""
        self.require_proper_priors()
        keys = jax.random.split(key, len(self.names))
        return {n: jnp.asarray(self.priors[n].sample(keys[i])) for i, n in enumerate(self.names)}

    def log_prior(self, params: Params) -> Float[Array, ""]:
        """The log prior density, −∞ outside the priors' ranges."""
        total = jnp.zeros(())
        for name, prior in self.priors.items():
            value = jnp.asarray(self._flatten(name, params[name]))
            total += jnp.where(_get_support(prior)(value), prior.log_prob(value), -jnp.inf).sum()
        return total

    def pointwise_log_likelihood(self, params: Params, predicted: Any = None) -> PyTree[Array]:
        """The log likelihood of each of the newest measurements, 0 where one is missing.

        With dependent errors each is conditional on those before it. The prediction at `params`,
        if it is at hand, saves a solve.
        """
        predicted = self.predict(params) if predicted is None else predicted
        values = [leaf.compute_log_likelihood() for leaf in self.pair_leaves(params, predicted)]
        return jax.tree.structure(self.observed).unflatten(values)

    def leave_one_out_log_likelihood(self, params: Params) -> PyTree[Array]:
        """The log likelihood of each of the newest measurements, given all the others."""
        leaves = self.pair_leaves(params, self.predict(params))
        values = [leaf.compute_leave_one_out_terms() for leaf in leaves]
        return jax.tree.structure(self.observed).unflatten(values)

    def sum_log_likelihood(self, params: Params) -> Float[Array, ""]:
        """The log likelihood of all data, NaN where the solve fails."""
        return sum_leaves([dataset.pointwise_log_likelihood(params) for dataset in self.datasets])

    def log_likelihood(self, params: Params) -> Float[Array, ""]:
        """The log likelihood of all data, −∞ where the solve fails."""
        total = self.sum_log_likelihood(params)
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def __call__(self) -> None:
        """The problem as a NumPyro program: `numpyro.infer.NUTS(problem)`."""
        params = {name: numpyro.sample(name, self.priors[name]) for name in self.names}
        for leaf in self.pair_leaves(params, self.predict(params)):
            if leaf.noise.is_dependent:
                numpyro.factor(join_key("observed", leaf.key), leaf.compute_log_likelihood().sum())
                continue
            distribution, present, filled = leaf.mask_missing()
            with numpyro.handlers.mask(mask=present):
                numpyro.sample(join_key("observed", leaf.key), distribution, obs=filled)
        if self.earlier is not None:
            numpyro.factor("earlier", self.earlier.log_likelihood(params))

    # Samplers work on a position: all free parameters as one vector without bounds or units.

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter's part of a position."""
        priors = {name: self.priors[name] for name in self.names}
        return {n: biject_to(p.support).inverse_shape(p.shape()) for n, p in priors.items()}

    @property
    def dimension(self) -> int:
        """The length of a position."""
        return sum(math.prod(shape) for shape in self.shapes.values())

    def per_coordinate(self, value_of: Callable[[str], Any]) -> np.ndarray:
        """For each number in a position, `value_of` the name of its parameter."""
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        return np.repeat([value_of(name) for name in self.names], sizes)

    def split(self, vector: Float[Array, " dimension"]) -> dict[str, Array]:
        """Cut a vector into one part per parameter."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), jnp.split(vector, ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def constrain(self, position: Float[Array, " dimension"]) -> dict[str, Array]:
        """The parameters at a position."""
        return {n: self._build_transform(n)(part) for n, part in self.split(position).items()}

    def unconstrain(self, params: Params) -> Float[Array, " dimension"]:
        """The position of parameters."""
        values = {n: jnp.asarray(self._flatten(n, params[n]), float) for n in self.names}
        parts = [self._build_transform(name).inv(value) for name, value in values.items()]
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    def log_jacobian(self, position: Float[Array, " dimension"]) -> Float[Array, ""]:
        """The log of the volume in parameters that a unit volume of positions maps to."""
        total = jnp.zeros(())
        for name, part in self.split(position).items():
            transform = self._build_transform(name)
            total += jnp.sum(transform.log_abs_det_jacobian(part, transform(part)))
        return total

    def log_prior_density(self, position: Float[Array, " dimension"]) -> Float[Array, ""]:
        """The log prior density of a position."""
        return self.log_prior(self.constrain(position)) + self.log_jacobian(position)

    def log_density(self, position: Float[Array, " dimension"]) -> Float[Array, ""]:
        """The log posterior density of a position, up to the evidence: what BlackJAX takes."""
        return self.log_prior_density(position) + self.log_likelihood(self.constrain(position))

    def _build_transform(self, name: str) -> Any:
        return build_transform(self.priors[name])


def _get_support(distribution: Distribution) -> Any:
    return distribution.support
