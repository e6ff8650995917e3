import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from difftumor.equations.solvers.grid import Grid
from difftumor.errors import InputError
from difftumor.io.visits import read_visits
from difftumor.studies.forecast import pace, run_forecast
from difftumor.studies.forecast.calibration import correlated_voxels
from difftumor.studies.forecast.series import Series, background_level
from difftumor.studies.forecast.synthetic import grown_densities, imaged

SHAPE, SPACING = (34, 40), (0.5, 0.4)
BRAIN = np.ones(SHAPE)
DISTANCE = np.hypot(*((np.indices(SHAPE).T - (15.3, 20.6)) * SPACING).T)
# A disc whose edge moves at 0.25 mm a day.
DISCS = {day: (2.5 + 0.25 * day > DISTANCE) * 1.0 for day in (0, 3, 6, 9)}


def write(folder, images, orientation):
    """The images, stored along other axes, with the same place for every voxel."""
    folder.mkdir()
    for name, values in {"brain": BRAIN, **images}.items():
        image = nib.Nifti1Image(values[..., None], np.diag([*SPACING, 1, 1]))
        image.as_reoriented(np.array(orientation)).to_filename(folder / f"{name}.nii.gz")
    table = pd.DataFrame({"day": list(images), "image": [f"{day}.nii.gz" for day in images]})
    table.to_csv(folder / "visits.csv", index=False)
    return folder / "visits.csv", "--brain", folder / "brain.nii.gz"


@pytest.fixture(scope="module")
def backtest():
    return run_forecast(DISCS, BRAIN, backtest=True, spacing=SPACING)


def test_a_backtest_follows_a_steady_front_and_scores_the_baselines(backtest):
    rows = backtest.tables["forecasts"].set_index("method")
    areas = [disc.sum() * 0.2 for disc in DISCS.values()]
    own, last = rows.loc["default"], rows.loc["last_image"]
    assert backtest.converged
    assert (own.origin_day, own.day, own.observed) == (6, 9, pytest.approx(areas[3]))
    assert own.predicted == pytest.approx(np.pi * 4.75**2, rel=0.05)
    assert own.lower < own.observed < own.upper
    assert own.interval_score == pytest.approx(own.upper - own.lower)
    assert own.dice > 0.95 > last.dice == pytest.approx(2 * areas[2] / (areas[2] + areas[3]))
    assert rows.predicted["linear_trend"] == pytest.approx(areas[2] + (areas[2] - areas[0]) / 2)
    assert backtest.tables["models"].plausibility.sum() == pytest.approx(1)


def test_neither_orientation_nor_the_forecast_visit_changes_the_map(backtest, cli, tmp_path):
    images = DISCS | {9: DISCS[0]}
    inputs = write(tmp_path / "turned", images, [[2, -1], [0, -1], [1, 1]])
    assert cli("forecast", *inputs, "--day", 9, "--out", tmp_path / "out").exit_code == 0
    written = nib.load(tmp_path / "out" / "probability_day9.nii.gz")
    np.testing.assert_array_equal(written.affine, nib.load(inputs[2]).affine)
    upright = nib.as_closest_canonical(written).get_fdata()[..., 0]
    np.testing.assert_allclose(upright, backtest.details.forecasts[0].probability, atol=1e-6)
    row, expected = pd.read_csv(tmp_path / "out" / "forecasts.csv"), backtest.tables["forecasts"]
    columns = ["predicted", "lower", "upper"]
    np.testing.assert_allclose(row[columns], expected[columns][:1], rtol=1e-8)
    assert row.predicted[0] == pytest.approx(upright.sum() * 0.2)


def test_rates_are_recovered_from_noisy_3d_densities():
    truth, days = {"diffusivity": 0.5, "growth_rate": 0.04}, (40, 65, 90, 115)
    brain = np.ones((23, 23, 15))
    densities = grown_densities(brain, 2.0, (2, 2, 2), truth, days)
    images = dict(zip(days, imaged(densities, np.random.default_rng(0), 0.01, 0.03), strict=True))
    result = run_forecast(images, brain, day=115, spacing=2)
    found, size = result.tables["parameters"].set_index("parameter"), result.tables["forecasts"]
    assert result.converged
    for name, value in (truth | {"capacity": 0.8}).items():
        assert found.estimate[name] == pytest.approx(value, rel=0.1), name
        assert found.lower[name] < value < found.upper[name] or name == "capacity", name
    assert size.lower[0] < size.observed[0] < size.upper[0]
    assert abs(size.error[0]) < 0.1
    stored = np.quantile(result.posterior["posterior"]["diffusivity"], [0.05, 0.95])
    np.testing.assert_allclose(stored, found.loc["diffusivity", ["lower", "upper"]].astype(float))


@pytest.mark.parametrize("lesions", [1, 3])
def test_the_hidden_margin_follows_the_true_tail(lesions):
    brain, truth = np.ones((47, 47)), {"diffusivity": 0.4, "growth_rate": 0.04}
    true = np.tile(grown_densities(brain, 2.0, (46, 46), truth, [100]), (1, lesions, 1))
    series = Series(np.zeros(1), imaged(true, np.random.default_rng(0)), true[0] >= 0, None, (2, 2))
    design = series.intervals(np.s_[:, :], [0], [1], mechanics=False)
    found = series.edge * np.exp(design.scenario.grid.to_image(design.depths[0]))
    hidden = (true[0] < series.edge) & (true[0] > series.edge / 10)
    assert np.median(found[hidden] / true[0][hidden]) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_a_model_with_mechanics_forecasts_the_same_steady_front(backtest):
    result = run_forecast(DISCS, BRAIN, day=9, models=["RD01", "MD01"], spacing=SPACING)
    shares = result.tables["models"].groupby("model").plausibility.sum()
    assert result.converged
    assert 0.05 < shares["MD01"] < 0.95
    alone = backtest.tables["forecasts"].predicted[0]
    assert result.tables["forecasts"].predicted[0] == pytest.approx(alone, rel=0.02)


def test_correlated_residuals_count_for_fewer():
    grid, rng = Grid(np.ones((199, 199), bool), 1.0), np.random.default_rng(0)
    white = rng.standard_normal((4, 200, 200))
    assert correlated_voxels(white, grid) < 1.2
    smooth = ndimage.uniform_filter(white, (1, 3, 3), mode="wrap")
    assert correlated_voxels(smooth, grid) == pytest.approx(9, rel=0.2)


def test_intervals_of_the_next_pace_cover_as_often_as_they_say():
    rng, radii, covered = np.random.default_rng(0), np.array([2, 3, 4, 5.0]), []
    relative = np.log((radii[1:] + radii[:-1]) / 10)
    for _ in range(400):
        exponent, scatter = rng.choice([0, rng.uniform(0, 2)]), 0.2 * rng.lognormal(0, 0.6)
        rates = -exponent * relative + rng.normal(0, np.hypot(scatter, 0.1), 3)
        ahead = pace.outlook(rates, 0.01 * np.eye(3), radii, 2, rng, 1000)
        covered.append(0.05 < np.mean(ahead.log_rates < rng.normal(0, scatter)) < 0.95)
    assert np.mean(covered) == pytest.approx(0.9, abs=0.04)


def test_a_slowing_exponent_of_one_makes_an_area_grow_linearly():
    ahead = pace.Outlook(np.zeros(1), np.ones(1), *[None] * 3)
    areas = [(1 + 0.1 * pace.growth_times(ahead, days, 0.1)[0]) ** 2 for days in (5, 10)]
    assert areas == pytest.approx([2, 3])


def test_background_noise_is_told_from_tumor():
    rng = np.random.default_rng(0)
    noisy = {day: np.clip(0.7 * DISCS[day] + rng.normal(0, 0.02, SHAPE), 0, 1) for day in (0, 3)}
    assert 0.08 < background_level(read_visits(noisy, BRAIN, spacing=SPACING), 9) < 0.16
    assert background_level(read_visits(DISCS, BRAIN, spacing=SPACING), 9) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"day": None}, "--day"),
        ({"backtest": True}, "either"),
        ({"day": 2}, "after the second visit, day 3"),
        ({"day": np.nan}, "after the second visit"),
        ({"day": 2027}, "day 99 at the latest"),
        ({"visits": {0: DISCS[0]}}, "needs 2 or more visits"),
        ({"visits": DISCS | {3: 0 * BRAIN}}, "day 3 shows no tumor"),
        ({"tissue": 7 * BRAIN}, "has the label 7"),
        ({"tissue": BRAIN}, "no grey or white"),
        ({"tissue": BRAIN[1:]}, "another grid"),
        ({"models": ["RD09"]}, "No model is called RD09"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        run_forecast(**{"visits": DISCS, "brain": BRAIN, "day": 12, "spacing": SPACING} | change)
