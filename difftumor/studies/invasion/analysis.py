"""The invasion study: profiles in, parameters out."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from difftumor import progress
from difftumor.core.fit import DEFAULT_LEVEL, check_level
from difftumor.equations.pde import PDE
from difftumor.errors import InputError
from difftumor.io.model_files import is_model_reference, load_model
from difftumor.io.profiles import read_profiles
from difftumor.io.tables import TableSource
from difftumor.methods.abc import AbcFit, check_particles
from difftumor.methods.gradient_matching import gradient_matching
from difftumor.models.invasion import Fisher, Haptotaxis
from difftumor.models.invasion_defaults import get_model_defaults
from difftumor.studies.invasion import messages
from difftumor.studies.invasion.fitting import fit_by_method, fit_reference, list_resolutions
from difftumor.studies.invasion.page import build_page
from difftumor.studies.invasion.setup import build_setup
from difftumor.studies.invasion.tables import InvasionDetails
from difftumor.studies.result import Result, study

type ModelName = Literal["haptotaxis", "fisher"]
type Method = Literal["nuts", "map", "abc-bcd", "abc-smc", "gradient-matching"]
type StartName = Literal["auto", "paper", "data"]
type NoiseName = Literal["mixed", "absolute"]
type Form = Literal["weak", "spline"]

_MISFIT_FRACTION = 0.3  # a correlated fraction of the noise at which the other start is tried


@study("invasion")
def run_invasion(
    profiles: TableSource,
    *,
    model: str | PDE | None = None,
    method: Method = "nuts",
    priors: Mapping[str, Any] | None = None,
    start: StartName = "auto",
    box: Sequence[float] | None = None,
    noise: NoiseName | None = None,
    form: Form = "weak",
    particles: int | None = None,
    polish: bool = True,
    columns: Mapping[str, str] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[InvasionDetails]:
    """Estimate the parameters of an invasion model from profiles of its fields.

    Args:
        profiles: A table with a time, a position (and y, in 2-D) and a column per measured field.
        model: By default haptotaxis if the table has n, f or m, and Fisher if it has a density.
            Or your own PDE, or its FILE.py:CLASS, whose species name the columns.
        priors: Replacements for default priors. A number fixes its parameter.
        start: "paper" is the paper's cluster at time 0, and "data" the first profile. "auto"
            takes the paper's unless the data contradict it.
        box: Where the walls stand: low and high, for each axis. By default around the data.
        noise: "absolute" is least squares, and the default for Fisher. "mixed" adds a part that
            grows with the value.
        form: Of gradient matching.
        particles: Of ABC; by default 10,000 for ABC-BCD and 500 for ABC-SMC.
        polish: Whether ABC-BCD goes on after the published stages, to the least distance.
        columns: The heading of each role that is not recognised.
    """
    check_level(level)
    model_files = [load_model(str(model))] if is_model_reference(model) else []
    model = model_files[0].model if model_files else model  # pyright: ignore[reportAssignmentType]
    if not isinstance(model, str | PDE | None):
        raise InputError(f"invasion takes a subclass of PDE; got {type(model).__name__}.")
    choices = {ModelName: model, Method: method, StartName: start, NoiseName: noise, Form: form}
    for kind, given in choices.items():
        if not isinstance(given, PDE | None) and given not in (allowed := get_args(kind.__value__)):
            raise InputError(f"{given!r} is no choice here. Use one of: {', '.join(allowed)}.")
    if particles is not None:
        check_particles(particles)
    priors = priors or {}
    built_in = {
        "haptotaxis": Haptotaxis(decay="beta" in map(str.lower, priors)),
        "fisher": Fisher(),
    }
    if model is None:
        data = read_profiles(profiles, [pde.species for pde in built_in.values()], columns)
        pde = next(pde for pde in built_in.values() if data.fields[0] in pde.species)
    else:
        pde = built_in[model] if isinstance(model, str) else model
        data = read_profiles(
            profiles, get_model_defaults(pde).column_groups or [pde.species], columns
        )
        data = data.renamed(pde.species[0]) if len(pde.species) == 1 else data
    setup, reference = build_setup(data, pde, start, box, priors, noise), None
    if method == "abc-bcd" and np.sum(setup.times > 0) < 2:
        raise InputError(f"ABC-BCD needs two times after the start, and {data.name} has one.")

    if method == "gradient-matching":  # Unlike a likelihood, it learns from the first profile too.
        problem = setup.build_pde_problem(list_resolutions(setup)[0], data.values)
        fit = gradient_matching(problem, form=form)
    else:
        reference = fit_reference(setup, seed)
        is_start_unchecked = start == "auto" and setup.from_paper and data.times[0] > 0
        if is_start_unchecked and reference.correlated_fraction > _MISFIT_FRACTION:
            with contextlib.suppress(InputError):  # The first profile may be too sparse.
                other = fit_reference(build_setup(data, pde, "data", box, priors, noise), seed)
                # Both models are compared on the profiles after the first.
                reference = max(
                    reference, other, key=lambda r: np.nansum(r.least_squares.log_likelihoods[1:])
                )
        setup, fit = reference.setup, fit_by_method(reference, method, seed, particles, polish)
    progress.note(f"{pde.name} model, from {messages.describe_start(setup)}")

    details = InvasionDetails(setup, fit, reference, level)
    tables = {"parameters": details.parameters, "profiles": details.profiles}
    settings = {"model": pde.name.lower(), "start": "paper" if setup.from_paper else "data"}
    settings |= {"box": setup.box.tolist(), "priors": setup.priors}
    if isinstance(fit, AbcFit):
        tables["rounds"] = fit.history()
    if reference is not None:
        tables["noise"], settings = details.noise, settings | reference.resolution._asdict()
    return Result(
        answer=messages.build_answer(details),
        tables=tables,
        page=lambda: build_page(details),
        details=details,
        inputs=[data, *model_files],
        failures=fit.failures,
        cautions=[*messages.list_warnings(details), *data.notes],
        diagnostics=fit.diagnostics,
        # The export holds the profiles, and not their scores.
        posterior=replace(fit, problem=reference.problem).to_arviz()
        if reference and fit.draws
        else None,
        settings=settings,
    )
