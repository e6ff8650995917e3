"""The mode of a population's posterior by Fisher scoring, for many cohorts in one batch.

Each subject's effects are integrated out by importance sampling of the full model, which gives the
likelihood and its gradient. A statistical linearization (`subject`) only proposes those
draws and gives the Fisher information: its own optimum is biased where parameters trade off.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.stats import qmc

from difftumor import progress
from difftumor.core.arrays import replace_fields
from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import MIN_ESS
from difftumor.core.fit import Fit
from difftumor.core.hierarchy_design import Stack
from difftumor.core.hierarchy_problem import PopulationProblem
from difftumor.errors import InputError
from difftumor.methods.entry import inference_method
from difftumor.methods.scoring.subject import Subject, SubjectProposal, draw_points

_SUBJECT_DRAWS, _POPULATION_DRAWS = 128, 1024
_MAX_STEP, _MAX_DRIFT = 0.5, 0.4  # In prior SDs.
_MAX_RELAXATION = 0.6  # The fraction of an update that a subject's proposal takes.
_ADAPTING_ROUNDS, _SCORING_ROUNDS, _MAX_ROUNDS = 7, 40, 300
_MIN_PRIOR_CURVATURE = 0.1  # In units of the prior's precision.


@inference_method
def fit_by_fisher_scoring(problems: Sequence[PopulationProblem], *, seed: int = 0) -> list[Fit]:
    """Fit each population's parameters, with draws from the Laplace approximation at their mode.

    It is far faster than `fit_mixed_effects`, and converges where typical values are weakly
    identified, but nothing checks that the posterior is normal. No result depends on another.

    Args:
        problems: Of one model, noise and shape of design. Each parameter of the model must vary
            between subjects, at one level, and the noise must be dependent.
    """
    validate_problem(problems[0], is_fitted=False)
    # The subjects come as items, so that cohorts of any size share one program.
    first = problems[0]
    subject = first.build_subject_problem(first.subject_model, None, np.zeros(0), first.noise)
    template = replace_fields(subject, priors={}, names=())
    stack = Stack.build([_remove_subjects(problem) for problem in problems])
    centers, widths = batch_map(_locate_prior, stack.rows, stack.select_rows(0), chunk=1)
    searches = [
        _Search(problem, stack.select_rows(index).rows, centers[index], widths[index])
        for index, problem in enumerate(problems)
    ]
    designs = first.design.batches[0][1].select_rows(0)
    # The model is an argument too: edits to it cannot be detected through a Problem without data.
    shared, running = (stack.select_rows(0), designs, template, template.model), searches
    for round_number in range(1, _MAX_ROUNDS + 1):
        progress.status(f"Fitting the {first.model.name} population: round {round_number}")
        items = jax.tree.map(lambda *x: np.concatenate(x), *(s.list_items() for s in running))
        results = batch_map(_score_subject, items, *shared, chunk=16)
        rows = jax.tree.map(lambda *x: np.stack(x), *((s.row, s.position) for s in running))
        priors = batch_map(_differentiate_prior, rows, shared[0], chunk=8)
        ends = np.cumsum([0, *(len(search.relaxation) for search in running)])
        for index, search in enumerate(running):
            part = slice(ends[index], ends[index + 1])
            proposals, terms = jax.tree.map(lambda values, part=part: values[part], results)
            search.take_step(proposals, terms, [x[index] for x in priors], round_number)
        if not (running := [search for search in running if not search.is_converged]):
            break
    return [search.build_fit(seed) for search in searches]


def validate_problem(problem: PopulationProblem, is_fitted: bool = True) -> None:
    """Reject a problem that this package cannot take. One that `is_fitted` has fewer conditions."""
    levels, names = problem.hierarchy.levels, problem.population_names
    varying = {*problem.hierarchy.priors, *(() if is_fitted else problem.subject_model.parameters)}
    is_dependent = getattr(problem.noise, "is_dependent", False)
    checks = {
        "one level of random effects": len(levels) == 1,
        "a random effect for each parameter of the model": varying == {*levels[0].effects},
        "scalar parameters": is_fitted or not any(problem.priors[name].shape() for name in names),
        "designs of one shape": len(problem.design.batches) == 1,
        "one dependent noise model": is_dependent and problem.subject_noises is None,
    }
    if missing := [text for text, is_met in checks.items() if not is_met]:
        raise InputError(f"Fisher scoring needs {missing[0]}. Use fit_mixed_effects.")


def _remove_effects(problem: PopulationProblem) -> PopulationProblem:
    priors = {name: problem.priors[name] for name in problem.population_names}
    return replace_fields(problem, priors=priors, names=tuple(priors))


def _remove_subjects(problem: PopulationProblem) -> PopulationProblem:
    return replace_fields(_remove_effects(problem).remove_model(), design=None, observed=None)


class _Item(NamedTuple):
    """One subject in one round. Its draws come from `proposal` and the population at `guide`."""

    population: Any
    position: Any
    guide: Any
    proposal: SubjectProposal
    relaxation: Any
    design: Any
    observed: Any
    covariates: Any
    points: Any


class _Search:
    """One cohort's search. Steps and curvatures are in units of the priors' SDs, `widths`."""

    # The inverse Hessian of BFGS, and the last gradient.
    bfgs_state: tuple[np.ndarray, np.ndarray] | None = None

    def __init__(self, problem: PopulationProblem, row: Any, center: Any, widths: Any) -> None:
        self.problem, self.row, count = _remove_effects(problem), row, len(problem.subjects)
        self.position = self.guide = center
        self.widths, self.step, self.step_scale = widths, 0 * center, 1.0
        dimension = len(problem.hierarchy.levels[0].effects)
        # Each subject has its own points, so that their errors cancel over a cohort.
        points = draw_points(_SUBJECT_DRAWS << count.bit_length(), dimension, seed=0)
        self.points = points[: count * _SUBJECT_DRAWS].reshape(count, _SUBJECT_DRAWS, -1)
        zeros = np.zeros((count, dimension))
        self.proposals = SubjectProposal(zeros * np.nan, np.tile(zeros[:, None], (1, dimension, 1)))
        self.moves, self.relaxation = 0.0, np.full(count, _MAX_RELAXATION)
        design = problem.design
        self.data = jax.device_get((design.batches[0][1].rows, problem.observed, design.covariates))

    def list_items(self) -> _Item:
        def repeat(values: Any) -> np.ndarray:
            return np.repeat(np.asarray(values)[None], len(self.relaxation), 0)

        row, position, guide = jax.tree.map(repeat, (self.row, self.position, self.guide))
        designs, observed, covariates = self.data
        state = row, position, guide, self.proposals, self.relaxation
        return _Item(*state, designs, observed, covariates, self.points)

    def take_step(self, proposals: Any, terms: Any, prior: Any, round_number: int) -> None:
        """Record the Laplace approximation at the current position, and move on."""
        values, scores, informations, is_failed = terms
        scores, widths = scores * self.widths, self.widths
        information = informations.sum(0) * np.outer(widths, widths)
        # For parameters that move no residual, the outer product of the scores is the information.
        other_scores = scores * (np.diag(information) == 0)
        information += other_scores.T @ other_scores
        information += np.diag(np.maximum(-prior[2] * widths**2, _MIN_PRIOR_CURVATURE))
        gradient, covariance = scores.sum(0) + prior[1] * widths, np.linalg.inv(information)
        step = covariance @ gradient
        self.mode, self.covariance = self.position, covariance * np.outer(widths, widths)
        log_volume = np.linalg.slogdet(2 * np.pi * self.covariance)[1] / 2
        self.log_evidence = float(values.sum() + prior[0] + log_volume)
        is_adapted = round_number > _ADAPTING_ROUNDS and not is_failed.any()
        # The remaining step must be under the Monte Carlo error of a mean of `MIN_ESS` draws.
        self.is_converged = is_adapted and gradient @ step < len(step) / MIN_ESS
        self.round_count = round_number

        has_overshot = gradient @ self.step < 0
        self.step_scale = np.clip(self.step_scale * (0.6 if has_overshot else 1.2), 0.01, 1.5)
        if round_number > _SCORING_ROUNDS:
            step = self._compute_bfgs_step(gradient, covariance)
        self.step = self.step_scale * step
        self.step *= _MAX_STEP / max(np.abs(self.step).max(), _MAX_STEP)
        self.position = self.position + self.step * widths
        # While the draws stay fixed, the likelihood is one smooth function. They stay ever longer,
        # or the optimum could alternate between two sets of draws.
        drift = np.abs((self.position - self.guide) / widths).max() / (1 + round_number / 50)
        if not is_adapted or drift > _MAX_DRIFT:
            self._update_proposals(proposals)

    def _compute_bfgs_step(self, gradient: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        """Learn the curvature where the information is a poor guide, as for data without noise."""
        metric = covariance
        if self.bfgs_state is not None:
            metric, change = self.bfgs_state[0], self.bfgs_state[1] - gradient
            if (curvature := change @ self.step) > 0:
                update = np.eye(len(gradient)) - np.outer(self.step, change) / curvature
                metric = update @ metric @ update.T + np.outer(self.step, self.step) / curvature
            self.step_scale = min(1.0, 1.3 * self.step_scale)
        self.bfgs_state = metric, gradient
        return metric @ gradient

    def _update_proposals(self, proposals: SubjectProposal) -> None:
        pairs = zip(proposals, self.proposals, strict=True)
        moves = np.nan_to_num(np.hstack([(new - old).reshape(len(new), -1) for new, old in pairs]))
        # Damp oscillation: shrink the relaxation where a subject's update reverses direction.
        factors = np.where(np.sum(moves * self.moves, 1) < 0, 0.6, 1.1)
        self.relaxation = np.minimum(self.relaxation * factors, _MAX_RELAXATION)
        self.guide, self.proposals, self.moves = self.position, proposals, moves
        self.bfgs_state = None

    def build_fit(self, seed: int) -> Fit:
        normal = qmc.MultivariateNormalQMC(self.mode, self.covariance, rng=seed)
        failure = f"Fisher scoring did not converge in {self.round_count} rounds"
        positions = normal.random(_POPULATION_DRAWS)
        draws = batch_map(_remove_subjects(self.problem).constrain, positions)
        return Fit.from_draws(
            self.problem,
            "Fisher scoring",
            {name: values[None] for name, values in draws.items()},
            diagnostics={"rounds": self.round_count},
            failures=() if self.is_converged else (failure,),
            log_evidence=self.log_evidence,
            log_evidence_se=np.nan,
        )


def _locate_prior(row: Any, populations: Stack) -> tuple[Array, Array]:
    """Return the mode of the prior among positions, and its SDs from the curvature there."""

    def take_newton_step(position: Array, _step: None) -> tuple[Array, Array]:
        _, gradient, diagonal = _differentiate_prior((row, position), populations)
        curvature = jnp.maximum(-diagonal, 0.01)
        return position + jnp.clip(gradient / curvature, -1, 1), curvature**-0.5

    zeros = jnp.zeros(populations.assemble(row).dimension)
    center, widths = jax.lax.scan(take_newton_step, zeros, length=40)
    return center, widths[-1]


def _differentiate_prior(item: tuple[Any, Array], populations: Stack) -> tuple[Array, ...]:
    """Return the log prior density, its gradient and its Hessian's diagonal, which is all of it."""
    row, position = item
    differentiate = jax.value_and_grad(populations.assemble(row).log_prior_density)
    (value, gradient), (_, diagonal) = jax.jvp(differentiate, [position], [jnp.ones_like(position)])
    return value, gradient, diagonal


def _score_subject(
    item: _Item, populations: Stack, designs: Stack, template: Any, model: Any
) -> tuple[SubjectProposal, tuple[Array, ...]]:
    """Return the next proposal; the log likelihood, score and information; whether they failed."""
    population = populations.assemble(item.population)
    problem = replace_fields(
        template, model=model, design=designs.assemble(item.design), observed=item.observed
    )

    def build_subject(position: Array) -> Subject:
        params = {**population.fixed, **population.constrain(position)}
        return Subject.build(problem, population.hierarchy, params, item.covariates)

    guide = build_subject(item.guide)
    proposal = guide.initialize_proposal(item.proposal)
    probes = guide.solve_probes(proposal)

    def standardize(position: Array) -> tuple[tuple[Array, Array], Any]:
        subject = build_subject(position)
        filtered = subject.run_filter(subject.linearize(proposal, probes))
        return (filtered.innovations, filtered.log_sds), filtered

    jacobians, filtered = jax.jacfwd(standardize, has_aux=True)(item.guide)
    information = filtered.compute_information(*jacobians)
    draws = guide.draw_effects(filtered, item.points)
    value, score = jax.value_and_grad(lambda x: build_subject(x).integrate(draws))(item.position)
    is_finite = jnp.isfinite(value + score.sum() + information.sum())
    terms = (jnp.where(is_finite, term, 0) for term in (value, score, information))
    return guide.update_proposal(proposal, filtered, item.relaxation), (*terms, ~is_finite)
