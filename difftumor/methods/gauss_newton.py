"""MAP by Gauss–Newton steps: a handful of solves, where a model has few parameters."""

import functools
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from difftumor.core.batching import batch_map
from difftumor.core.fit import Fit
from difftumor.core.model import Model, Params
from difftumor.core.noise import DependentResiduals
from difftumor.core.observations import ObservedLeaf
from difftumor.core.problem import Problem
from difftumor.core.trees import TreeLayout, ravel_leaves, unflatten_parameters
from difftumor.errors import InputError
from difftumor.methods.descent import Optima, run_multistart
from difftumor.methods.entry import inference_method
from difftumor.methods.laplace import add_intervals, check_other_modes, fit_laplace
from difftumor.methods.modes import collect_modes
from difftumor.methods.optimize import describe_optimizer_failures

_CONVERGED_GAIN = 1e-4  # the gain in log density that a further step predicts
_STALLED_GAIN = 1e-2  # the same, where rounding or a kink in the model refuses ever shorter steps
_MAX_STEP = 2.0


class ScoringState(NamedTuple):
    """One row per start: where it ended, the log density, its gradient and Fisher information."""

    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    information: np.ndarray

    @property
    def predicted_gain(self) -> np.ndarray:
        step = np.linalg.solve(self.information, self.gradient[..., None])[..., 0]
        return np.where(np.isfinite(self.log_density), np.sum(step * self.gradient, 1) / 2, np.inf)

    @property
    def converged(self) -> np.ndarray:
        return self.predicted_gain < _STALLED_GAIN


@inference_method
def gauss_newton(
    problem: Problem,
    *,
    seed: int = 0,
    start: Fit | None = None,
    starts: int | None = None,
    max_steps: int = 100,
    intervals: bool = True,
    correct: bool = True,
) -> Fit:
    """`maximum_a_posteriori` by damped Fisher scoring, with derivatives in forward mode.

    A step costs one solve per parameter of the model, and ten or twenty steps are usually enough.
    The noise must have a finite variance.
    """
    maximize = functools.partial(run_fisher_scoring, problem, max_steps=max_steps)
    optima = run_multistart(maximize, problem, seed, start, starts, 1.0)
    best = optima.log_density.argmax()
    if not np.isfinite(optima.log_density[best]):
        raise InputError(
            f"{problem.model.name} has no finite likelihood and gradient at any start. Check "
            "that it predicts finite values, that no power or root of 0 makes its gradient NaN, "
            "and that the noise model allows the data."
        )
    mode = run_fisher_scoring(problem, optima.position[[best]], max_steps, jacobian=False)
    params = batch_map(problem.constrain, mode.position, chunk=1)
    fit = Fit(
        problem,
        "MAP",
        {name: params[name][0] for name in problem.names},
        diagnostics={"log_posterior": float(mode.log_density[0])},
        failures=describe_optimizer_failures(optima.log_density, optima.converged, max_steps),
    )
    if not intervals:
        return fit
    position, information = optima.position[best], optima.information[best]
    laplace = fit_laplace(problem, position, curvature=information, seed=seed, correct=correct)
    if len(optima.position) > 1:
        candidates = Optima(optima.position, optima.log_density, optima.converged)
        modes = collect_modes(problem, candidates, lambda row, _: optima.information[row])
        laplace = check_other_modes(laplace, modes)
    return add_intervals(fit, laplace)


def run_fisher_scoring(
    problem: Problem,
    positions: np.ndarray,
    max_steps: int = 100,
    *,
    observed: PyTree[np.ndarray] = None,
    jacobian: bool = True,
) -> ScoringState:
    """Run damped Fisher scoring from each position.

    Args:
        observed: One data set per position, in place of the problem's.
        jacobian: Whether to maximise the density of positions, whose mode lies inside the priors'
            ranges, or that of the parameters. The first is the safer from afar.
    """
    if problem.earlier is not None:
        raise InputError("Gauss–Newton takes all data at once. Use `maximum_a_posteriori`.")
    problem.require_gradients("Gauss–Newton")
    data = jax.tree.map(
        lambda leaf, values: np.broadcast_to(values, (len(positions), *leaf.shape)),
        problem.observed,
        problem.observed if observed is None else observed,
    )
    state = _evaluate(problem, np.array(positions), data, jacobian)
    damping = np.full(len(positions), 1e-3)
    for _ in range(max_steps):
        is_active = (
            np.isfinite(state.log_density)
            & (state.predicted_gain > _CONVERGED_GAIN)
            & (damping < 1e4)
        )
        if not is_active.any():
            break
        rows = np.flatnonzero(is_active)
        steps = _compute_steps(state.gradient[rows], state.information[rows], damping[rows])
        trial_data = jax.tree.map(operator.itemgetter(rows), data)
        trial = _evaluate(problem, state.position[rows] + steps, trial_data, jacobian)
        is_improved = trial.log_density > state.log_density[rows]
        for old, new in zip(state, trial, strict=True):
            old[rows[is_improved]] = new[is_improved]
        damping[rows] = np.where(
            is_improved, damping[rows] / 10, np.maximum(10 * damping[rows], 1e-3)
        )
    return state


def compute_fisher_information(problem: Problem, position: np.ndarray) -> np.ndarray:
    """The Fisher information at `position` plus the prior's curvature, for `fit_laplace`."""
    return run_fisher_scoring(problem, position[None], max_steps=0).information[0]


def compute_sensitivities(problem: Problem, samples: Params) -> tuple[PyTree, PyTree]:
    """For each row of `samples`, the prediction and its Jacobian in each parameter of the model.

    A fixed pytree gets no Jacobian, which would cost a solve for each of its entries.
    """
    count = len(next(iter(samples.values())))
    fixed = {n: np.broadcast_to(x, (count, *x.shape)) for n, x in problem.fixed.items()}
    constants = {name: x for name, x in problem.fixed.items() if name in problem.layouts}
    names = [name for name in problem.model.parameters if name not in constants]
    params = {name: np.asarray((fixed | dict(samples))[name]) for name in names}
    shared = problem.model, problem.design, constants, problem.layouts
    return batch_map(_solve, params, *shared, chunk=1)


def _compute_steps(
    gradient: np.ndarray, information: np.ndarray, damping: np.ndarray
) -> np.ndarray:
    """Damped Newton steps. A coordinate that would exceed `_MAX_STEP` gets more damping."""
    identity = np.eye(gradient.shape[1])
    matrix = information * (1 + damping[:, None, None] * identity)
    for _ in range(30):
        steps = np.linalg.solve(matrix, gradient[..., None])[..., 0]
        is_too_long = np.abs(steps) > _MAX_STEP
        if not is_too_long.any():
            break
        matrix = matrix * (1 + 0.5 * is_too_long[:, None] * identity * np.abs(steps[:, None]))
    return np.clip(steps, -_MAX_STEP, _MAX_STEP)  # pyright: ignore[reportPossiblyUnboundVariable]


def _evaluate(
    problem: Problem, positions: np.ndarray, data: PyTree, jacobian: bool
) -> ScoringState:
    # The solve is a program of its own, so other priors, noise or data do not compile it again.
    samples = batch_map(problem.constrain, positions, chunk=1)
    items = positions, data, compute_sensitivities(problem, samples)
    log_density, gradient, information = batch_map(
        _compute_score, items, problem, np.float64(jacobian), chunk=1
    )
    usable = np.isfinite(log_density + gradient.sum(1) + information.sum((1, 2)))
    information = np.where(usable[:, None, None], information, np.eye(problem.dimension))
    gradient = np.where(usable[:, None], gradient, 0)
    return ScoringState(
        positions, np.where(usable, log_density, -np.inf), gradient, information.astype(float)
    )


def _solve(
    params: Params, model: Model, design: Any, constants: Params, layouts: dict[str, TreeLayout]
) -> tuple[PyTree, PyTree]:
    def predict(params: Params) -> tuple[PyTree, PyTree]:
        predicted = model(unflatten_parameters(layouts, {**constants, **params}), design)
        return predicted, predicted

    try:
        jacobian, predicted = jax.jacfwd(predict, has_aux=True)(params)
    except TypeError:  # A `custom_vjp`, such as diffrax's default adjoint, has no forward mode.
        jacobian, predicted = jax.jacrev(predict, has_aux=True)(params)
    return predicted, jacobian


class TangentModel(Model):
    """A model's prediction and jacobians at the very parameters that this one is called with."""

    predicted: PyTree[Array]
    jacobians: PyTree[dict[str, Array]]  # for each leaf of `predicted`, by parameter
    layouts: dict[str, TreeLayout]
    model_name: str = eqx.field(static=True)
    parameters = {}

    @property
    def name(self) -> str:
        return self.model_name

    def __call__(self, params: Params, design: Any) -> PyTree[Array]:
        values = {**params, **{n: layout.flatten(params[n]) for n, layout in self.layouts.items()}}

        def linearize(predicted: Array, jacobians: dict[str, Array]) -> Array:
            shifts = {
                name: values[name] - jax.lax.stop_gradient(values[name]) for name in jacobians
            }
            changes = [jnp.tensordot(jacobians[n], x, jnp.ndim(x)) for n, x in shifts.items()]
            return predicted + sum(changes)

        return jax.tree.map(linearize, self.predicted, self.jacobians)


def _compute_moments(leaf: ObservedLeaf) -> Array:
    """Scaled so that their jacobians are the square root of a Gaussian's information."""
    distribution = leaf.build_distribution()
    leaf.check_shape(distribution.shape())
    if isinstance(distribution, DependentResiduals) and distribution.limits is None:
        # The moments of each value given the earlier ones.
        innovations, log_sds = leaf.mask_missing()[0].whiten(leaf.observed)  # pyright: ignore[reportAttributeAccessIssue]
        scale_change = jnp.exp(log_sds - jax.lax.stop_gradient(log_sds))
        return jnp.stack([innovations * scale_change, np.sqrt(2) * log_sds])
    try:
        mean, variance = distribution.mean, distribution.variance
    except NotImplementedError:
        raise InputError(
            f"Gauss–Newton needs the noise's mean and variance, which "
            f"{type(leaf.noise).__name__} does not give. Use `maximum_a_posteriori`."
        ) from None
    variance = jnp.where(variance == 0, 1.0, jnp.broadcast_to(variance, leaf.observed.shape))
    mean /= jax.lax.stop_gradient(jnp.sqrt(variance))
    both = jnp.stack([mean, jnp.log(variance) / np.sqrt(2)])
    return jnp.where(jnp.isnan(leaf.observed), 0.0, both)


def _compute_score(
    item: tuple[Array, PyTree[Array], tuple], problem: Problem, jacobian: Array
) -> tuple[Array, ...]:
    position, observed, (predicted, jacobians) = item
    tangent = TangentModel(predicted, jacobians, problem.layouts, problem.model.name)
    local = eqx.tree_at(lambda p: (p.model, p.observed), problem, (tangent, observed))

    def compute_log_density(position: Array) -> Array:
        return local.log_density(position) - (1 - jacobian) * local.log_jacobian(position)

    def moments(position: Array) -> Array:
        params = local.constrain(position)
        leaves = local.pair_leaves(params, local.predict(params))
        return ravel_leaves([_compute_moments(leaf) for leaf in leaves])

    root = jax.jacfwd(moments)(position)
    information = root.T @ root
    curvature = jnp.abs(jnp.diag(jax.hessian(local.log_prior_density)(position)))
    noise_names = dict(problem.noise_names).values()
    # A noise scale that the data lack has far more curvature than the Fisher information shows.
    rows = np.flatnonzero(problem.per_coordinate(lambda name: name in noise_names))
    if len(rows):
        hessian = jax.hessian(lambda x: -compute_log_density(position.at[rows].set(x)))(
            position[rows]
        )
        curvature = curvature.at[rows].max(jnp.diag(hessian) - jnp.diag(information)[rows])
    return *jax.value_and_grad(compute_log_density)(position), information + jnp.diag(
        curvature + 1e-12
    )
