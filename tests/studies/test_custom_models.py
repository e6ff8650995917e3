"""Commands run a user's model from FILE.py:CLASS."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import difftumor as dt
from benchmarks.equations.pde_models import Invasion
from difftumor.io.model_files import load_model
from difftumor.models.invasion import PAPER_VALUES
from tests.toys import round_brain

SOURCE = """
import numpyro.distributions as dist
import difftumor as dt

RATE = {"rate": dt.Parameter(dist.Uniform(0.01, 1.0), "1/day")}

class Spread(dt.PDE):
    species = ("Glia",)
    parameters = RATE | {"diffusivity": dt.Parameter(dist.LogNormal(-4.0, 1.0), "mm²/day")}

    def build_transport_terms(self, params, state, t):
        return {"Glia": dt.Diffusion(params["diffusivity"])}

    def compute_reaction_rates(self, params, state, t):
        return {"Glia": params["rate"] * state["Glia"]}

class Decay(dt.ODE):
    parameters = RATE

    def compute_initial_state(self, params):
        return {"level": 1.0}

    def compute_derivatives(self, params, state, t):
        return {"level": -params["rate"] * state["level"]}

    def compute_observables(self, params, state, design):
        return state["level"]
"""
CONFIG = "[time]\nat = [0, 2]\n[parameters]\nrate = 0.5\n"


@pytest.fixture(autouse=True)
def write_model_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SOURCE, "utf-8")


def test_simulate_runs_a_file_only_if_the_command_line_names_it(cli):
    domain = "[domain]\nshape = [12, 12]\nspacing = 1\n[start]\nradius = 3\n"
    Path("run.toml").write_text(f'model = "mine.py:Spread"\n{CONFIG}{domain}')
    rejected = cli("simulate", "run.toml", "--out", "out")
    assert rejected.exit_code == 2 and "--model mine.py:Spread" in rejected.stderr
    assert cli("simulate", "run.toml", "--model", "mine.py:Spread", "--out", "out").exit_code == 0
    result = dt.load_result("out")
    first, last = result.tables["series"]["Glia"]
    assert last / first == pytest.approx(np.e, rel=0.005)
    assert (
        result.run["inputs"]["mine.py"] == hashlib.sha256(Path("mine.py").read_bytes()).hexdigest()
    )


def test_simulate_doses_an_ode():
    Path("run.toml").write_text(f"{CONFIG}[doses]\ndays = 1\ndose = 3\n")
    levels = dt.run_simulate("run.toml", model="mine.py:Decay").tables["series"]["level"]
    np.testing.assert_allclose(levels, [1, np.exp(-1) + 3 * np.exp(-0.5)], rtol=1e-3)


def test_invasion_recovers_an_exact_solution(cli):
    time, x = (grid.ravel() for grid in np.meshgrid(np.arange(6.0), np.linspace(0, 1, 41)))
    glia = np.exp(0.2 * time) * (2 + np.cos(np.pi * x) * np.exp(-0.03 * np.pi**2 * time))
    glia += np.random.default_rng(0).normal(0, 0.005, len(x))
    pd.DataFrame({"time": time, "position": x, "glia": glia}).to_csv("glia.csv", index=False)
    for method in ("gradient-matching", "map"):
        outcome = cli(
            "invasion", "glia.csv", "--model", "mine.py:Spread", "--method", method, "--out", method
        )
        assert outcome.exit_code == 0, outcome.output
        np.testing.assert_allclose(
            dt.load_result(method).tables["parameters"]["estimate"], [0.2, 0.03], rtol=0.02
        )


@pytest.mark.slow
def test_opal_selects_a_model_from_a_file():
    visits = {day: round_brain(29, 5.5 * np.exp(0.1 * day))[1] for day in (0, 2, 4, 6, 8)}
    result = dt.run_opal(visits, round_brain(29)[0], models=["mine.py:Spread"], spacing=1.0)
    assert result.converged
    assert result.details.selection.fit.estimate["rate"] == pytest.approx(0.2, abs=0.03)
    assert "mine.py" in dt.load_result(result.save("out")).run["inputs"]


def test_gradient_matching_takes_the_declared_equations():
    profiles = dt.Haptotaxis()(PAPER_VALUES, dt.Assay(cells=160))
    fit = dt.gradient_matching(dt.Problem(Invasion(), dt.Assay(), profiles, dt.noise.Normal(1.0)))
    np.testing.assert_allclose(fit.summary()["estimate"], list(PAPER_VALUES.values()), rtol=0.02)
    times, decay = np.linspace(0, 5, 12), load_model("mine.py:Decay").model
    fit = dt.gradient_matching(dt.Problem(decay, times, np.exp(-0.4 * times), dt.noise.Normal(1.0)))
    assert fit.estimate["rate"] == pytest.approx(0.4, rel=0.005)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine.py", "FILE.py:CLASS"),
        ("mine.py:Sprad", "It has: Spread, Decay"),
        ("other.py:Spread", "other.py: No such file"),
        ("broken.py:Spread", "broken.py, line 2: NameError"),
    ],
)
def test_an_invalid_reference_is_named(reference, message):
    Path("broken.py").write_text("x = 1\ny = z\n")
    with pytest.raises(dt.InputError, match=message):
        load_model(reference)
