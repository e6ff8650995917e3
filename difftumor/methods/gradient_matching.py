"""Gradient matching: fit a model's equations to derivatives of the data, without solving them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import interpolate, optimize

from difftumor.core.fit import Fit
from difftumor.core.model import Params, quantiles
from difftumor.core.problem import Problem
from difftumor.core.trees import check_keys, flatten_by_key
from difftumor.equations.ode import ODE
from difftumor.equations.pde import PDE
from difftumor.equations.terms import Term
from difftumor.errors import InputError
from difftumor.methods.entry import inference_method
from difftumor.statistics.smoothing import along_axes, fill_gaps, smooth

MIN_NODES = 4  # along time and each axis of space
_MAX_GRID = 2_000_000
_BUMPS = 9  # along each axis
_TIME_SHARE, _SPACE_SHARE = 0.8, 0.5  # of an axis that a bump covers
_BUMP_POWER = 4
_SEGMENTS = 16

type Fields = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False)
class MatchedFit(Fit):
    """A Fit, and the model's parameters that appear in no measured equation."""

    unmatched: tuple[str, ...] = ()
    uses_solver: ClassVar[bool] = False


@inference_method
def gradient_matching(problem: Problem, *, form: Literal["weak", "spline"] = "weak") -> MatchedFit:
    """A quick estimate without uncertainty, for a first look or as another method's `start`.

    The model is a `PDE` on an `Assay`, with data shaped (time, field, point) or in a dict by
    field, or an `ODE` without doses that observes some of its states, in any pytree. Noise biases
    the estimate. An equation counts if all of its fields were measured. A parameter in no such
    equation fails the fit. It gets its prior's median, as the noise's do.

    Args:
        form: "weak" integrates the equations against smooth bumps, which takes a derivative off
            the data. "spline" smooths the data and matches the equations point by point, as Xiao,
            Thomas and Chaplain (2021) do.
    """
    model = problem.model
    if not isinstance(model, PDE | ODE):
        raise InputError(f"Gradient matching needs equations, and {model.name} is no PDE or ODE.")
    if problem.earlier is not None:
        raise InputError("Gradient matching takes one data set, not a problem made by `then`.")
    problem.require_proper_priors()
    if form not in ("weak", "spline"):
        raise InputError(f"The form is 'weak' or 'spline', not {form!r}.")
    spans = {
        n: quantiles(problem.priors[n], np.array([1e-6, 0.5, 1 - 1e-6])) for n in problem.names
    }
    medians = problem.complete_parameters({name: span[1] for name, span in spans.items()})
    axes, values = _on_a_grid(problem, *_list_fields(problem, medians))
    data = (_weak_form if form == "weak" else _spline_form)(axes, values)
    compute_residuals = _build_residuals(model, data)
    residuals = compute_residuals(medians)
    names = [name for name, residual in residuals.items() if np.isfinite(residual).all()]
    if not names:
        raise InputError(
            f"Gradient matching needs every field of at least one equation of {model.name}, at "
            "several times and positions. Use a method that solves the model."
        )
    size = max(float(np.linalg.norm([data.rates[name] for name in names])), 1e-300)

    def compute_relative_residual(params: Params) -> np.ndarray:
        residuals = compute_residuals(problem.complete_parameters(params))
        return np.concatenate([residuals[name] for name in names]) / size

    return _least_squares(
        problem, spans, compute_relative_residual, f"gradient matching ({form} form)"
    )


class _Data(NamedTuple):
    """Fields on a grid of time and space, and the linear map under which equations must hold.

    Attributes:
        gradients: Each field's spatial gradient, shaped (axis, time, *space).
        rates: Each field's time derivative, projected.
        project: Takes a field, and the axis along which to differentiate it first, or None.
    """

    axes: list[np.ndarray]
    values: Fields
    gradients: Fields
    rates: Fields
    project: Callable[[np.ndarray, int | None], np.ndarray]


def _list_fields(problem: Problem, params: Params) -> tuple[Sequence[str], Sequence[str]]:
    """Return the model's fields, and those that the data hold, in their order."""
    model, design = problem.model, problem.design
    if isinstance(model, PDE):
        if not hasattr(design, "points"):
            raise InputError(
                "Gradient matching of a PDE needs profiles: use an Assay as the design."
            )
        keys = list(flatten_by_key(problem.observed)[0])
        if keys != [""]:
            check_keys("observed", keys, "the Assay's fields", design.fields)
        return model.species, design.fields if keys == [""] else keys
    assert isinstance(model, ODE)
    if np.size(getattr(design, "dose_times", ())):
        raise InputError("Gradient matching takes no doses. Use a method that solves the model.")
    names = list(model.compute_initial_state(params))
    # Distinct values show which state each observable is.
    markers = {float(np.sqrt(2 + 7 * index)): name for index, name in enumerate(names)}
    state = {name: jnp.asarray(marker) for marker, name in markers.items()}
    leaves = flatten_by_key(model.compute_observables(params, state, design))[0]
    keys = list(flatten_by_key(problem.observed)[0])
    if keys != [""]:
        check_keys(f"The prediction of {model.name}", list(leaves), "observed", keys)
    observables = np.hstack([np.ravel(leaf) for leaf in leaves.values()]).tolist()
    if not all(isinstance(value, float) and value in markers for value in observables):
        raise InputError(f"Gradient matching needs {model.name} to observe its states directly.")
    return names, [markers[value] for value in observables]


def _build_residuals(model: Any, data: _Data) -> Callable[[Params], Fields]:
    """Build the function that gives each equation's projected residual."""
    matrices = [_cardinal(x)(x, nu=1) for x in data.axes[1:]]

    def differentiate_image(image: Array) -> Array:
        products = (jnp.tensordot(matrix, image, (1, axis)) for axis, matrix in enumerate(matrices))
        return jnp.stack([jnp.moveaxis(product, 0, axis) for axis, product in enumerate(products)])

    def evaluate_equations(
        params: Params, state: dict[str, Array], gradients: dict[str, Array], t: Array
    ) -> tuple[Any, Any]:
        if isinstance(model, ODE):
            return model.compute_derivatives(params, state, t), {}

        def differentiate(image: Array) -> Array:
            """A species has the gradient of its smoother; a derived image is interpolated."""
            name = next((name for name in state if state[name] is image), None)
            return differentiate_image(image) if name is None else gradients[name]

        fluxes = {
            name: [
                term.compute_flux(state[name], differentiate)
                for term in (terms if isinstance(terms, Sequence) else [terms])
                if isinstance(term, Term)
            ]
            for name, terms in model.build_transport_terms(params, state, t).items()
        }
        return model.compute_reaction_rates(params, state, t), fluxes

    evaluate_all_times = jax.jit(jax.vmap(evaluate_equations, (None, 0, 1, 0)))
    gradients = data.gradients if matrices else {}
    arguments = jax.device_put((data.values, gradients, data.axes[0]))

    def list_parts(params: Params) -> Iterator[tuple[Any, ...]]:
        """Yield fields' names with a source or a flux, the latter shaped (axis, time, *space)."""
        sources, fluxes = jax.device_get(evaluate_all_times(params, *arguments))
        for name, source in sources.items():
            yield name, np.broadcast_to(source.T, data.values[name].T.shape).T, None
        yield from ((n, None, flux.swapaxes(0, 1)) for n, parts in fluxes.items() for flux in parts)

    def compute_residuals(params: Params) -> Fields:
        residuals: Fields = {}
        for name, source, flux in list_parts(params):
            residual = residuals.get(name, data.rates[name].ravel())
            if source is not None:
                residual = residual - data.project(source, None).ravel()
            for axis, component in enumerate(() if flux is None else flux, 1):
                residual = residual + data.project(component, axis).ravel()
            residuals[name] = residual
        return residuals

    return compute_residuals


def _on_a_grid(
    problem: Problem, names: Sequence[str], measured: Sequence[str]
) -> tuple[list[np.ndarray], Fields]:
    """The nodes along time and space, and each field there; NaN for one that was not measured."""
    design = problem.design
    times = np.asarray(
        getattr(design, "times", getattr(design, "observation_times", design)), float
    )
    points = np.asarray(getattr(design, "points", np.zeros((1, 0))), float)
    leaves = jax.tree.leaves(problem.observed)
    observed = np.hstack([np.reshape(leaf, (len(times), -1, len(points))) for leaf in leaves])
    present = ~np.isnan(observed).all((1, 2))
    nodes = [np.unique(x, return_inverse=True) for x in (times[present], *points.T)]
    axes, shape = [x for x, _ in nodes], [len(x) for x, _ in nodes]
    if min(shape) < MIN_NODES or np.prod(shape, dtype=float) > _MAX_GRID:
        raise InputError(
            f"Gradient matching needs a grid of at least {MIN_NODES} times and positions, and at "
            f"most {_MAX_GRID:,} nodes; these data have {' × '.join(map(str, shape))}."
        )
    values = {name: np.full(shape, np.nan) for name in names}
    for row, name in enumerate(measured):
        index = nodes[0][1][:, None], *(inverse for _, inverse in nodes[1:])
        values[name][index] = observed[present, row]
        values[name] = fill_gaps(axes, values[name])
    return axes, values


def _cardinal(x: np.ndarray) -> interpolate.BSpline:
    """For each node, the spline that is 1 there and 0 at the others."""
    gaps = np.diff(x)
    degree = 1 if gaps.max() > 8 * gaps.min() else 3  # a cubic would swing between close nodes
    return interpolate.make_interp_spline(x, np.eye(len(x)), degree)


def _bumps(x: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """What gives, from values at `x`, their integrals against bumps, and those of their slope."""
    fine = np.linspace(x[0], x[-1], 801)
    reach = max(share, min(6 / len(x), 0.95)) * (x[-1] - x[0]) / 2
    places = (fine - np.linspace(x[0] + reach, x[-1] - reach, _BUMPS)[:, None]) / reach
    base, cardinal = np.maximum(1 - places**2, 0), _cardinal(x)(fine)
    minus_slope = 2 * _BUMP_POWER * places * base ** (_BUMP_POWER - 1) / reach
    return base**_BUMP_POWER @ cardinal, minus_slope @ cardinal


def _weak_form(axes: list[np.ndarray], values: Fields) -> _Data:
    slopes = [_cardinal(x)(x, nu=1) for x in axes[1:]]
    gradients = {
        name: np.array([_along(slope, field, axis) for axis, slope in enumerate(slopes, 1)])
        for name, field in values.items()
    }
    bumps = [_bumps(x, _SPACE_SHARE if axis else _TIME_SHARE) for axis, x in enumerate(axes)]

    def project(field: np.ndarray, slope_along: int | None) -> np.ndarray:
        return along_axes([pair[axis == slope_along] for axis, pair in enumerate(bumps)], field)

    rates = {name: project(field, 0) for name, field in values.items()}
    return _Data(axes, values, gradients, rates, project)


def _spline_form(axes: list[np.ndarray], values: Fields) -> _Data:
    if len(axes[0]) > MIN_NODES + 1:
        # A start relaxes faster than it is sampled, and would bend the spline at later times.
        axes, values = [axes[0][1:], *axes[1:]], {name: x[1:] for name, x in values.items()}
    jets = {}
    for name, field in values.items():
        jets[name] = np.full((1 + len(axes), *field.shape), np.nan)
        if np.isfinite(field).all():
            fitted = smooth(axes, field, _SEGMENTS)
            jets[name][:] = [
                fitted.values(axes),
                *(fitted.derivative(axes, i) for i in range(len(axes))),
            ]

    def project(field: np.ndarray, slope_along: int | None) -> np.ndarray:
        if slope_along is not None:
            x = axes[slope_along]
            field = _along(_cardinal(x)(x, nu=1), field, slope_along)
        return field[(slice(1, -1),) * len(axes)]

    values, gradients = ({n: jet[rows] for n, jet in jets.items()} for rows in (0, slice(2, None)))
    rates = {name: project(jet[1], None) for name, jet in jets.items()}
    return _Data(axes, values, gradients, rates, project)


def _along(matrix: np.ndarray, field: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(np.tensordot(matrix, field, (1, axis)), 0, axis)


def _least_squares(
    problem: Problem, spans: Fields, compute_residual: Callable[[Params], np.ndarray], method: str
) -> MatchedFit:
    names = [name for name in problem.names if name in problem.model.parameters]
    if any(spans[name].ndim > 1 for name in names):
        raise InputError("Gradient matching takes parameters that are single numbers.")
    low, middle, high = np.array([spans[name] for name in names], float).reshape(-1, 3).T

    def residual(fractions: np.ndarray) -> np.ndarray:
        return compute_residual(dict(zip(names, low + fractions * (high - low), strict=True)))

    first = (middle - low) / (high - low)
    solution = optimize.least_squares(residual, first, bounds=(0, 1), ftol=1e-12, gtol=1e-14)
    matched = np.any(solution.jac != 0, axis=0)
    found = np.where(matched, low + solution.x * (high - low), middle)
    estimate = {name: spans[name][1] for name in problem.names} | dict(
        zip(names, found, strict=True)
    )
    unmatched = [name for name, is_matched in zip(names, matched, strict=True) if not is_matched]
    return MatchedFit(
        problem,
        method,
        {name: np.asarray(value) for name, value in estimate.items()},
        diagnostics={"relative_residual": float(np.linalg.norm(solution.fun))},
        failures=tuple(f"no measured equation holds {name}; fix it" for name in unmatched),
        unmatched=tuple(unmatched),
    )
