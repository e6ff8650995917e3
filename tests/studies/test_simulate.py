import contextlib
import importlib
import inspect
import io
import pkgutil
import re
from base64 import b64decode

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from difftumor import Model, models
from difftumor.errors import InputError
from difftumor.io.configs import read_config
from difftumor.studies.simulate import brain, in_vitro, run_simulate
from difftumor.studies.simulate.example import write_example

GLIOMA = """\
model = "RD01"
[time]
end = 4
reports = 2
[parameters]
diffusivity = 0.2
growth_rate = 0.0
[domain]
shape = [16, 12]
spacing = [0.5, 1.0]
[start]
radius = 2.5
"""
TIME = {"time": {"at": [0, 1, 2]}}
BOX = TIME | {"domain": {"shape": [12], "spacing": 0.2}}
FAMILIES = {
    "Glioma": TIME
    | {"model": "rd01", "domain": {"shape": [8, 8], "spacing": 1}, "start": {"radius": 2}},
    "Mixture": BOX | {"model": "mixture"},
    "Haptotaxis": BOX | {"model": "haptotaxis", "parameters": {"beta": 0.1}},
    "Fisher": TIME
    | {
        "model": "fisher",
        "domain": {"shape": 40, "spacing": 25},
        "start": {"density": 1e-3, "gap": 400},
        "parameters": {"lambda": 0, "D": 900},
    },
    "Growth": TIME | {"model": "gompertz"},
    "Radiotherapy": TIME
    | {
        "model": "exponential",
        "start": {"volume": 100},
        "radiotherapy": {"days": [1], "dose": 2, "compartments": 1},
        "parameters": {"growth_rate": 0.1, "radiosensitivity": 0.3},
    },
    "ChangepointModel": TIME | {"model": "changepoint", "mice": 3},
    "SimilarArms": TIME | {"model": "changepoint", "mice": 3, "arms": 2},
    "Removal": {
        "model": "removal",
        "time": {"end": 3},
        "parameters": {"total": 80, "detection": 0.5, "trend": 0},
    },
}
EXACT = {
    "Fisher": ("density", [0.6] * 3),
    "Radiotherapy": ("volume", 100 * np.exp([0, 0.1, 0.2 - 0.72])),
    "Removal": ("found", [40, 20, 10]),
}


def test_every_model_in_the_library_can_be_configured():
    modules = pkgutil.iter_modules(models.__path__, "difftumor.models.")
    found = {
        name
        for module in modules
        if not module.name.startswith("difftumor.models.growth")  # those of `difftumor growth`
        for name, kind in inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        if issubclass(kind, Model) and not inspect.isabstract(kind)
    }
    # An ImageSeries is a Glioma seen through images; Growth and Radiotherapy solve a _VolumeODE.
    helpers = {
        "FactorRegression",
        "ImageSeries",
        "IntervalGlioma",
        "_VolumeODE",
        "PDE",
        "ProfileModel",
        "Spreading",
    }
    helpers |= {"HierarchicalModel", "ScanModel", "_Format1Model"}  # They wrap other models.
    assert found - helpers <= set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs(family):
    run = run_simulate(FAMILIES[family]).details
    assert type(run.model).__name__ == family
    assert (run.series[next(iter(run.units))] > 0).all()
    if family in EXACT:
        np.testing.assert_allclose(run.series[EXACT[family][0]], EXACT[family][1])


@pytest.mark.parametrize(
    ("family", "parameters", "cause"),
    [
        ("Fisher", {"lambda": 1e12}, "reached max_steps"),
        ("ChangepointModel", {"log_regrowth_rate": 50}, "NaN or infinite"),
    ],
)
def test_a_failed_solve_names_its_cause(family, parameters, cause):
    config = FAMILIES[family] | {"parameters": parameters}
    with pytest.raises(InputError, match=f"no solution at these `parameters`.*{cause}"):
        run_simulate(config | {"time": {"at": [0, 1, 500]}})


def test_the_command_writes_a_series_images_and_an_animation(cli, tmp_path):
    as_windows_saves = GLIOMA.replace("model", "Model").replace("\n", "\r\n").encode("utf-8-sig")
    (tmp_path / "run.toml").write_bytes(as_windows_saves)
    assert cli("simulate", tmp_path / "run.toml", "--out", tmp_path / "out").exit_code == 0
    series = pd.read_csv(tmp_path / "out" / "series.csv")
    assert series.time.tolist() == [0, 2, 4]
    np.testing.assert_allclose(series.area, np.pi * 2.5**2, rtol=0.03)
    last = nib.load(tmp_path / "out" / "fields" / "tumor_day4.nii.gz")
    assert last.get_fdata().sum() * 0.5 == pytest.approx(series.area[2], rel=1e-4)
    gif = re.search(r"image/gif;base64,([^\"]+)", (tmp_path / "out" / "report.html").read_text())
    assert Image.open(io.BytesIO(b64decode(gif[1]))).n_frames == 3


def test_fields_without_an_image_grid_go_to_netcdf(tmp_path):
    fields = xr.load_dataset(run_simulate(FAMILIES["Fisher"]).save(tmp_path / "out") / "fields.nc")
    assert fields.density.sel(time=0, x=12.5).item() == pytest.approx(1e-3)
    assert fields.density.sel(time=0, x=487.5) == 0 < fields.density.sel(time=2, x=487.5)


def test_orientation_does_not_change_a_simulation(tmp_path):
    labels = np.random.default_rng(0).choice([1, 2, 3], (8, 7, 6)).astype(np.uint8)
    upright, found = nib.Nifti1Image(labels, np.diag([1, 1.5, 2, 1])), []
    for image in upright, upright.as_reoriented(np.array([[1, -1], [2, 1], [0, -1]])):
        image.to_filename(path := tmp_path / "tissue.nii")
        place = {"domain": {"tissue": path}, "start": {"centre": [2, 3, 6], "radius": 2.5}}
        found.append(run_simulate(FAMILIES["Glioma"] | place).details.fields.images["tumor"])
    np.testing.assert_allclose(*found, atol=1e-6)
    assert found[0][0, 5:].sum() == 0 < found[0][0, 2].sum()


def test_the_examples_are_valid(tmp_path):
    write_example(tmp_path, 0)
    assert len(read_config(tmp_path / "glioma.toml").checked(brain.Setup).radiotherapy.days) == 30
    assert read_config(tmp_path / "vascular.toml").checked(in_vitro.MixtureSetup).domain.shape


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("diffusivity", "difusivity", "`parameters.difusivity` .* mean `diffusivity`"),
        ("radius", "raduis", "`start.raduis` .* mean `radius`"),
        ("[time]", "[tiem]", "`tiem` .* mean `time`"),
        ("RD01", "RD1", "mean `RD01`"),
        ('model = "RD01"', "", "`model` is missing"),
        ("0.2", "-0.2", "`parameters.diffusivity` cannot be -0.2"),
        ("0.2", "nan", "`parameters.diffusivity` cannot be nan"),
        ("0.2", '"fast"', "`parameters.diffusivity` cannot be 'fast'"),
        ("0.2", "true", "`parameters.diffusivity` cannot be True"),
        ("0.2", "0,2", "not valid TOML.* line 6"),
        (
            "rate = 0.0",
            "rate = 1e9",
            "RD01 has no solution at these `parameters`. The solver reached max_steps",
        ),
        ("end = 4", "end = 0", "`time.end` cannot be 0"),
        ("[0.5, 1.0]", "[1, 1, 1]", "`domain.spacing` has 3 numbers"),
        ("[0.5, 1.0]", "1e-300", "`domain.spacing` cannot be 1e-300"),
        ("2.5", "2.5\n[radiotherapy]\ndays = 1\ndose = 200", "`radiotherapy.dose` .* not cGy"),
        ("radius = 2.5", r'image = "scans\tumor.nii"', "`start.image` .* Write paths with /"),
        ("radius", "a." * 30 + "b", "nests over"),
        pytest.param("2.5", "2.5\n#" + " " * 2**20, "limit of 1 MB", id="size"),
        ("[16, 12]", "[9000, 9000, 9000]", r"needs about [\d,.]+ GB .* larger voxels"),
        ("shape = [16, 12]\nspacing = [0.5, 1.0]", 'mask = "no.nii"', "`domain.mask` .* missing"),
        ("2.5", "2.5\ncentre = [90, 90]", "`start.centre` .* no voxel"),
        ("2.5", "2.5\n[radiotherapy]\ndays = [1, 2, 3]\ndose = [2, 2]", "`radiotherapy` .* `dose`"),
    ],
)
def test_a_mistake_names_its_key(tmp_path, old, new, message):
    (tmp_path / "run.toml").write_text(GLIOMA.replace(old, new))
    with pytest.raises(InputError, match=f"(?s){message}"):
        run_simulate(tmp_path / "run.toml")


@given(
    st.floats(1e-9, 1e9),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([" ", "\t", "\xa0"]),
)
def test_any_way_of_saving_keeps_the_values(tmp_path_factory, value, encoding, end, space):
    text = GLIOMA.replace("0.2", f"{value!r} # mm²/day").replace("\n", end).replace(" ", space)
    (path := tmp_path_factory.getbasetemp() / "saved.toml").write_bytes(text.encode(encoding))
    setup = read_config(path).checked(brain.Setup)
    assert (setup.parameters["diffusivity"], setup.domain.shape) == (value, [16, 12])


WORDS = st.sampled_from([*brain.Setup.model_fields, "days", "dose", "shape", "end", "at", "x"])
VALUES = st.recursive(
    st.floats() | st.integers() | st.booleans() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(WORDS, VALUES)
def test_any_content_is_taken_or_refused_plainly(key, value):
    with contextlib.suppress(InputError):
        setup = read_config(FAMILIES["Glioma"] | {key: value}).checked(brain.Setup)
        assert np.all(np.diff([-1, *setup.time.times]) > 0)
