"""The simulate study: from a configuration to a series, fields and an animation."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from difftumor import progress
from difftumor.core.model import Model
from difftumor.io.configs import Config, ConfigSource, read_config
from difftumor.io.folders import write_netcdf
from difftumor.io.images import Image
from difftumor.io.model_files import is_model_reference, load_model
from difftumor.models.glioma import GLIOMA_MODELS
from difftumor.models.radiotherapy import LAWS
from difftumor.studies.result import Result, study
from difftumor.studies.simulate import brain, curves, custom, in_vitro, report
from difftumor.studies.simulate.common import Simulation

MODELS: dict[str, Callable[[Config, int], Simulation]] = {
    **dict.fromkeys(GLIOMA_MODELS, brain.simulate_glioma),
    "mixture": in_vitro.simulate_mixture,
    "haptotaxis": in_vitro.simulate_haptotaxis,
    "fisher": in_vitro.simulate_fisher,
    **dict.fromkeys(LAWS, curves.simulate_volume),
    "changepoint": curves.simulate_xenograft,
    "removal": curves.simulate_removal,
}


@study("simulate")
def run_simulate(
    config: ConfigSource, *, model: Model | str | None = None, seed: int = 0
) -> Result[Simulation]:
    """Run the model that a TOML file, or a mapping of the same layout, describes.

    Args:
        model: Your own PDE or ODE, or its FILE.py:CLASS, in place of the configuration's `model`.
            A file that only the configuration names is not run.
        seed: For tip cells, and for what differs between simulated mice.
    """
    source = read_config(config)
    model_files = [load_model(model)] if isinstance(model, str) else []
    given: Model | None = model_files[0].model if isinstance(model, str) else model
    name = str(source.content.get("model", ""))
    family = {known.lower(): run for known, run in MODELS.items()}.get(name.lower())
    if given is not None:
        if family or name.rpartition(":")[2] not in ("", type(given).__name__):
            raise source.refusal("model", f"is {name}, but the given model is {given.name}.")
        source = replace(source, content={"model": given.name} | source.content)
        name, family = given.name, partial(custom.simulate_model, given)
    elif is_model_reference(name):
        raise source.refusal("model", f"names a file. To run its code, add --model {name}.")
    elif not name:
        raise source.refusal("model", f"is missing from the top. Use: {', '.join(MODELS)}.")
    elif family is None:
        raise source.unknown(f"model = {name}", name, MODELS, "model")
    progress.status(f"Simulating {name}")
    run = family(source, seed)
    parameters = _tabulate_parameters(run, source)
    assumed = parameters.parameter[parameters.source == "default"].tolist()
    listed = ", ".join(assumed) if len(assumed) < 9 else f"{len(assumed)} parameters; see the table"
    return Result(
        answer=report.answer(run),
        tables={"series": run.series, "parameters": parameters},
        page=partial(report.page, run, parameters),
        details=run,
        inputs=[source, *model_files, *run.inputs],
        cautions=[
            *run.warnings,
            *[f"Not given, so set to their defaults: {listed}."] * bool(assumed),
        ],
        files=_build_field_writers(run),
        settings={"configuration": source.content},
    )


def _tabulate_parameters(run: Simulation, source: Config) -> pd.DataFrame:
    given = source.content.get("parameters", {})
    return pd.DataFrame(
        {
            "parameter": name,
            "value": float(value),
            "unit": run.model.parameters[name].unit,
            "source": "given" if name.lower() in given else "default",
        }
        for name, value in run.params.items()
        if np.ndim(value) == 0
    )


def _build_field_writers(run: Simulation) -> dict[str, Callable[[Path], object]]:
    fields, times = run.fields, run.series.time
    if fields is None:
        return {}
    if fields.grid is not None:
        return {
            f"fields/{name}_day{time:.8g}.nii.gz": partial(_write_image, fields.grid, image)
            for name, images in fields.images.items()
            for time, image in zip(times, images, strict=True)
        }
    shape = next(iter(fields.images.values())).shape[1:]
    axes = zip("xyz", shape, fields.spacing, fields.origin, strict=False)
    unit = {"units": fields.length_unit or "1"}
    coordinates = {axis: (axis, first + step * np.arange(n), unit) for axis, n, step, first in axes}
    arrays = {name: (("time", *coordinates), images) for name, images in fields.images.items()}
    dataset = xr.Dataset(arrays, {"time": times.to_numpy(), **coordinates})
    return {"fields.nc": partial(write_netcdf, dataset)}


def _write_image(grid: Image, values: np.ndarray, path: Path) -> None:
    grid.like_input(values).to_filename(path)
