import json

import arviz
import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import difftumor as dt
from difftumor.io.images import read_image
from difftumor.io.visits import read_visits
from difftumor.models.glioma import Glioma, Scenario
from difftumor.studies.opal.stages import make_stages, split_visits
from tests.toys import round_brain


def rat(data, name="rat09"):
    return data / "rat_glioma" / name / "visits.csv", data / "rat_glioma" / name / "brain.nii.gz"


@pytest.fixture(scope="module")
def rat09(data):
    return dt.run_opal(*rat(data))


def test_rat09_gives_the_reference_areas(rat09):
    visits = rat09.details.visits
    observed = [11.13, 19.56, 27.44, 30.81, 34.44, 40.56, 44.19]
    assert [visits.size(day) for day in visits.days] == pytest.approx(observed, abs=0.006)
    areas = rat09.tables["areas"]
    assert set(areas["model"]) == {"RD01"}
    assert list(areas["predicted"]) == pytest.approx([16.3, 26.6, 33.1, 33.4, 43.7, 47.8], abs=0.2)
    assert areas.eval("lower < model_lower < predicted < model_upper < upper").all()
    assert rat09.converged
    assert not rat09.cautions
    assert len(rat09.tables["sensitivity"]) == 85


def test_the_evidence_matches_quadrature(rat09):
    fit = rat09.details.selection.candidates["RD01"].calibrated
    nodes, weights = np.polynomial.legendre.leggauss(32)
    diffusivity, rate = np.meshgrid(0.2 + 0.15 * nodes, 0.9 + 0.7 * nodes)
    grid = {"diffusivity": diffusivity.ravel(), "growth_rate": rate.ravel()}
    heights = dt.batch_map(fit.problem.log_likelihood, grid)
    exact = logsumexp(heights, b=np.outer(weights, weights).ravel() / 4)
    assert fit.log_evidence == pytest.approx(exact, abs=0.05)


def test_rd01_has_the_reference_sensitivities(rat09):
    visits = rat09.details.visits
    scenario = Scenario(visits.domain(20), visits.tumor(10), 0.25, [10], mechanics=False)
    problem = dt.Problem(Glioma("RD01"), scenario, [np.nan], dt.noise.Normal(1.0))
    table = dt.morris(problem, trajectories=2000).table
    assert list(table["mu_star"]) == pytest.approx([43.3, 80.9], rel=0.02)


def test_stages_on_one_domain_share_its_elasticity():
    brain, small = round_brain(9, 1.5)
    images = dict.fromkeys([0, 1], small) | dict.fromkeys([2, 3], small | ~brain)
    visits = read_visits(images, brain, spacing=0.5)
    stages = make_stages(visits, split_visits(visits, None, None, None), True)
    modes = [stage.scenario.elasticity.modes for stage in stages]
    assert [own is modes[0] for own in modes] == [True, True, True, False]


def test_the_predicted_visit_changes_nothing_but_the_score(rat09):
    visits = rat09.details.visits
    images = {day: visits.density(day) for day in visits.days}
    images[20] = np.roll(images[18], 9, axis=0)
    other = dt.run_opal(images, visits.brain.values, spacing=0.25, models=["RD01"])
    for name in ("areas", "sensitivity", "validation", "parameters"):
        ours = rat09.tables[name].query("model == 'RD01'").drop(columns="observed", errors="ignore")
        pd.testing.assert_frame_equal(other.tables[name][ours.columns], ours)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("rat05", "--calibrate 9,11,13 --validate 14,15 --predict 18"),
        ("rat06", "--calibrate 10,12,14,15,16 --validate 19,21 --predict 23"),
    ],
)
def test_the_default_split(data, name, split):
    assert str(split_visits(read_visits(*rat(data, name)), None, None, None)) == split


@pytest.mark.parametrize("family", ["RD01", "PF01"])
@pytest.mark.slow
def test_the_generating_family_is_recovered_from_simulated_areas(family):
    designs = [
        Scenario(*round_brain(21), 0.25, days, mechanics=False) for days in ([0.5, 1, 2], [3])
    ]
    model = Glioma(family)
    truth = {name: parameter.prior.mean for name, parameter in model.parameters.items()}
    stages = []
    for design, key in zip(designs, jax.random.split(jax.random.key(0)), strict=True):
        areas = model(truth, design) * (1 + 0.01 * jax.random.normal(key, (len(design.days),)))
        stages.append(dt.Data(design, areas, dt.noise.Normal(sd=0.04 * areas)))
    selection = dt.opal([Glioma("RD01"), Glioma("PF01")], *stages, tolerance=0.05, trajectories=4)
    assert selection.selected == family
    assert selection.validation.valid


@pytest.fixture
def files(tmp_path, cli):
    cli("example", "opal", "--out", tmp_path / "in")
    return tmp_path / "in"


def run(cli, files, *options):
    inputs = files / "visits.csv", "--brain", files / "brain.nii.gz"
    return cli("opal", *inputs, "--out", files.parent / "out", *options)


def test_the_command_writes_a_whole_folder_and_says_first_when_no_model_passes(cli, files):
    outcome = run(cli, files, "--models", "rd01", "--tolerance", "0.001", "--predict", "20,22")
    assert outcome.exit_code == 0
    assert "Visits: --calibrate 10,12,14,15 --validate 16,18 --predict 20,22" in outcome.stdout
    out = files.parent / "out"
    page = (out / "report.html").read_text()
    assert page.index("passed validation, so") < page.index("Forecast (not validated) for day 22")
    assert list(pd.read_csv(out / "models.csv"))[:9] == [
        *("model", "category", "log_evidence", "log_evidence_se", "plausibility"),
        *("aic_weight", "bic_weight", "valid", "selected"),
    ]
    assert list(pd.read_csv(out / "areas.csv")["observed"].isna()) == [False] * 6 + [True]
    record = json.loads((out / "run.json").read_text())
    assert record["min_ess"] >= 400
    assert len(record["inputs"]) == 9
    assert set(arviz.from_netcdf(out / "posterior.nc").posterior) == {"diffusivity", "growth_rate"}


def replace_image(name, change, spacing=0.25):
    def edit(files):
        values = change(read_image(files / name).values)
        read_image(np.ones_like(values), spacing=spacing).like_input(values).to_filename(
            files / name
        )

    return edit


def replace_table(change):
    return lambda files: (files / "visits.csv").write_text(
        change((files / "visits.csv").read_text())
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replace_image("day14.nii.gz", lambda v: v[:-1]), "another grid"),
        (replace_image("day14.nii.gz", lambda v: v, 0.5), "another grid"),
        (replace_image("brain.nii.gz", lambda v: 0 * v), "is empty"),
        (replace_image("day12.nii.gz", lambda v: 0 * v), "day12.nii.gz has no tumor voxel"),
        (replace_image("day12.nii.gz", lambda v: np.where(v, v, np.nan)), "NaN"),
        (replace_image("day12.nii.gz", lambda v: v * 812.5), "densities between 0 and 1"),
        (lambda files: (files / "day16.nii.gz").unlink(), "row 6: The image"),
        (replace_table(lambda text: text.replace("\n14,", "\n12,")), "row 4, column 'day'"),
        (replace_table(lambda text: "\n".join(text.split("\n")[:4])), "too few visits"),
    ],
)
def test_bad_input_gets_one_message_that_names_the_cause(cli, files, edit, message):
    edit(files)
    outcome = run(cli, files)
    assert outcome.exit_code == 2
    assert message in outcome.stderr
    assert outcome.stderr.count("\n") == 1
    assert not (files.parent / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--calibrate", "10,13"), "no visit on day 13"),
        (("--calibrate", "10,16", "--validate", "14"), "must follow one another"),
        (("--models", "RD07"), "No model is called RD07"),
        (("--prior", "growth=0,1"), "No model has a parameter 'growth'"),
        (("--prior", "growth_rate=2,1"), "LOW lower"),
        (("--prior", "poisson_ratio=0.3,0.6"), "poisson_ratio"),
        (("--level", "90"), "between 0 and 1"),
    ],
)
def test_bad_options_are_named(cli, files, options, message):
    outcome = run(cli, files, *options)
    assert outcome.exit_code == 2
    assert message in outcome.stderr


def test_a_typed_table_reads_like_a_clean_one(files):
    clean = read_visits(files / "visits.csv", files / "brain.nii.gz")
    rows = [f"{day:02.0f}.03.2024;.\\day{day:.0f}.nii.gz" for day in reversed(clean.days)]
    (files / "typed.csv").write_text("\r\n".join(["Rat 4", "", "DATE;File", *rows, ";"]), "utf-16")
    typed = read_visits(files / "typed.csv", files / "brain.nii.gz")
    assert typed.days == tuple(day - 10 for day in clean.days)
    assert [image.digest for image in typed.images] == [image.digest for image in clean.images]
