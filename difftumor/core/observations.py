"""Observations, an array or a pytree of arrays, and the noise model of each of their leaves."""

from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.distributions import Distribution

from difftumor.core.arrays import copy_arrays
from difftumor.core.model import Parameter, Params
from difftumor.core.noise import (
    Censored,
    DependentResiduals,
    Gamma,
    LogNormal,
    LogStudentT,
    Noise,
    Normal,
    Poisson,
    StudentT,
)
from difftumor.core.noise.base import list_layers
from difftumor.core.trees import check_keys, flatten_by_key, join_key
from difftumor.errors import InputError

# A custom noise model may take any pytree as the prediction of one array of observations.
_ARRAY_NOISE_TYPES = (Normal, StudentT, Gamma, LogNormal, LogStudentT, Poisson)


def get_noise_models(noise: PyTree[Noise]) -> dict[str, Noise]:
    """Return the noise models by key; a single one has the key ""."""
    models = flatten_by_key(noise, lambda _, node: node is None or isinstance(node, Noise))[0]
    for key, model in models.items():
        if not isinstance(model, Noise):
            raise InputError(
                f"{join_key('noise', key)} must be a noise model, such as noise.Normal(sd=1.0); "
                f"got {model!r}."
            )
    return models


def get_noise_parameters(noise: PyTree[Noise]) -> dict[str, Parameter]:
    """Return the estimated settings, named like `noise_sd`, or `noise_sd.volume` in a pytree."""
    return {
        join_key(name, key): parameter
        for key, model in get_noise_models(noise).items()
        for name, parameter in model.parameters.items()
    }


def convert_observations(observed: Any, noise: PyTree[Noise]) -> PyTree[Array]:
    """Convert each leaf to a float array, and check the structure against that of `noise`.

    A list or tuple that is rectangular is one leaf, unless `noise` has a model for each entry.
    """
    noise_keys = [] if isinstance(noise, Noise) else list(get_noise_models(noise))

    def is_leaf(key: str, node: Any) -> bool:
        is_parent = any(other.startswith(f"{key}.") or not key for other in noise_keys)
        return node is None or (not is_parent and _is_rectangular(node))

    leaves, structure = flatten_by_key(observed, is_leaf)
    if not leaves:
        raise InputError(f"observed holds no array; got {observed!r}.")
    if not isinstance(noise, Noise):
        check_keys("noise", noise_keys, "observed", list(leaves))
    return structure.unflatten(_convert_leaf(key, leaf) for key, leaf in leaves.items())


def _is_rectangular(node: Any) -> bool:
    if type(node) not in (list, tuple):
        return False
    try:
        np.ma.array(node, float)
    except TypeError, ValueError:
        return False
    return True


def _convert_leaf(key: str, observed: Any) -> Array:
    """Convert an array (traced, masked or plain), a list or a pandas column to floats."""
    if isinstance(observed, jax.Array):
        observed = copy_arrays(observed)
    else:
        observed = np.ma.array(observed, float, copy=True).filled(np.nan)
    if not isinstance(observed, jax.core.Tracer) and np.isinf(observed).any():
        index = np.argwhere(np.isinf(observed))[0].tolist()
        raise InputError(
            f"{join_key('observed', key)}{index} is infinite. Use NaN for a missing measurement."
        )
    return jnp.asarray(observed, float)


class ObservedLeaf(NamedTuple):
    """One array of observations, with its prediction, its noise model and that one's inputs."""

    model_name: str
    key: str
    observed: Array
    predicted: Any
    noise: Noise
    params: Params
    design: Any = None

    def build_distribution(self) -> Distribution:
        """The distribution of the measurements."""
        return self.noise.for_design(self.design)(self.params, self.predicted)

    def simulate(self, key: PRNGKeyArray) -> Array:
        """Draw measurements."""
        values = jnp.asarray(self.build_distribution().sample(key))
        if isinstance(list_layers(self.noise)[-1], Poisson):  # An integer cannot be NaN.
            return jnp.where(jnp.isnan(self.predicted), jnp.nan, values)
        return values

    def forecast(self, key: PRNGKeyArray, earlier: ObservedLeaf) -> Array:
        """Draw measurements, given the residuals of `earlier` if the errors are dependent."""
        distribution = self.build_distribution()
        if not isinstance(distribution, DependentResiduals):
            return self.simulate(key)
        earlier_distribution: Any = earlier.mask_missing()[0]
        return distribution.sample_conditional(key, earlier_distribution, earlier.observed)

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise InputError unless the observations have the predicted `shape`."""
        if shape != self.observed.shape:
            location = f" for {self.key!r}" if self.key else ""
            raise InputError(
                f"{self.model_name} predicts shape {shape}{location}, but the observations "
                f"have shape {self.observed.shape}. Give one value per prediction; NaN if missing."
            )

    def mask_missing(self) -> tuple[Distribution, Array, Array]:
        """Return the distribution, the mask of present events, and observations without NaN."""
        present, predicted = ~jnp.isnan(self.observed), self.predicted
        if self._is_elementwise and np.shape(predicted) == present.shape:
            # A missing measurement may have an SD of NaN or 0, which would poison gradients.
            # Other noise may mix predictions, so that a present one needs them all.
            predicted = jnp.where(present, predicted, 1.0)
        distribution = self._replace(predicted=predicted).build_distribution()
        self.check_shape(distribution.shape())
        # A masked NaN would still poison gradients, so a valid value stands in for it.
        support: Any = distribution.support
        filled = jnp.where(present, self.observed, support.feasible_like(self.observed))
        return distribution, present.all(axis=tuple(range(-distribution.event_dim, 0))), filled

    def compute_log_likelihood(self) -> Array:
        """One term per measurement, 0 where one is missing. Their sum is the log likelihood."""
        (distribution, present, filled), predicted = self.mask_missing(), self.predicted
        if isinstance(distribution, DependentResiduals):
            terms = distribution.compute_log_terms(self.observed)
            is_infinite = jnp.isinf(distribution.loc) & ~jnp.isnan(self.observed)
            return jnp.where(is_infinite.any() & jnp.isnan(terms), -jnp.inf, terms)
        values = distribution.log_prob(filled)
        if isinstance(predicted, jax.Array) and predicted.shape == np.shape(values):
            # An overflow rules the parameters out. It must not become the NaN of a failed solve.
            values = jnp.where(jnp.isinf(predicted) & jnp.isnan(values), -jnp.inf, values)
        return jnp.where(present, values, 0.0)

    def compute_leave_one_out_terms(self) -> Array:
        """The log likelihood of each measurement given all others, 0 where one is missing."""
        distribution = self.mask_missing()[0]
        if isinstance(distribution, DependentResiduals):
            return distribution.compute_leave_one_out_terms(self.observed)
        return self.compute_log_likelihood()

    @property
    def _is_elementwise(self) -> bool:
        return isinstance(list_layers(self.noise)[-1], Normal | Gamma | LogNormal)

    def find_incompatible_setting(self) -> tuple[int, ...] | None:
        """Return the shape of a noise setting that is tied to the design of the observations."""
        shapes, predicted_shape = list_setting_shapes(self.noise), np.shape(self.predicted)
        for layer in list_layers(self.noise)[:-1]:
            if shape := np.shape(getattr(layer, "times", None)):  # pyright: ignore
                return shape
        is_resized = isinstance(self.noise, Normal | Gamma | LogNormal | Censored) and not all(
            len(shape) <= len(predicted_shape)
            and all(s in (1, n) for s, n in zip(shape[::-1], predicted_shape[::-1], strict=False))
            for shape in shapes
        )
        return shapes[0] if is_resized or self.observed.shape in shapes else None


def simulate_leaves(key: PRNGKeyArray, leaves: list[ObservedLeaf]) -> list[Array]:
    """Draw measurements for each leaf, independently."""
    keys = jax.random.split(key, len(leaves)) if len(leaves) > 1 else [key]
    return [leaf.simulate(leaf_key) for leaf, leaf_key in zip(leaves, keys, strict=True)]


def list_setting_shapes(noise: PyTree[Noise]) -> list[tuple[int, ...]]:
    """Return the shapes of the given settings that have several values."""
    settings: list[Any] = jax.tree.leaves(noise, lambda node: isinstance(node, Distribution))
    return [np.shape(leaf) for leaf in settings if np.size(leaf) > 1]


def pair_leaves(
    model_name: str,
    observed: PyTree[Array],
    predicted: PyTree,
    noise: PyTree[Noise],
    params: Params,
    design: Any = None,
) -> list[ObservedLeaf]:
    """Pair each leaf of `observed` with its prediction and its noise model.

    `params` holds the settings of `noise` under the names of `get_noise_parameters`.
    """
    observations, models = flatten_by_key(observed)[0], get_noise_models(noise)
    subject = f"The prediction of {model_name}"
    predictions = flatten_by_key(predicted, lambda key, _: key in observations)[0]
    check_keys(subject, list(predictions), "observed", list(observations))
    leaves = []
    for key, values in observations.items():
        noise_key, prediction = key if key in models else "", predictions[key]
        model = models[noise_key]
        if type(list_layers(model)[-1]) in _ARRAY_NOISE_TYPES:
            prediction = _stack_prediction(subject, key, prediction)
        settings = {name: params[join_key(name, noise_key)] for name in model.parameters}
        leaves.append(
            ObservedLeaf(model_name, key, values, prediction, model, {**params, **settings}, design)
        )
    return leaves


def _stack_prediction(subject: str, key: str, prediction: Any) -> Any:
    """Stack a rectangular list or tuple, as its observations were; reject any other pytree."""
    parts = flatten_by_key(prediction)[0]
    if type(prediction) in (list, tuple) and len(set(map(np.shape, parts.values()))) == 1:
        return jnp.asarray(prediction)
    keys = [join_key(key, part) if key else part for part in parts]
    check_keys(subject, keys, "observed", [key])
    return prediction
