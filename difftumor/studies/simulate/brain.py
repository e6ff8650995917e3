"""The glioma models, in a box or in a brain from images."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat, model_validator

from difftumor.core.batching import call_on_best_device
from difftumor.core.model import Params
from difftumor.equations.solvers.grid import require_memory
from difftumor.errors import InputError
from difftumor.io.configs import Config, Keys
from difftumor.io.geometry import unify_geometry
from difftumor.io.images import Image, read_image
from difftumor.io.parameter_values import read_parameter_values
from difftumor.io.tissue import (
    GREY_RATIO,
    check_tissue_labels,
    relative_diffusivity,
    standardize_tissue_labels,
)
from difftumor.io.tumor_masks import select_tumor_labels
from difftumor.io.visits import check_brain_mask, check_tumor_values, reject_brain_mask
from difftumor.models.glioma import Glioma, Scenario
from difftumor.studies.simulate import common
from difftumor.studies.simulate.common import Course, Fields, Lengths, Refine, Shape, Simulation

_IMAGES_TO_SET_UP = 12
_MAX_DOSE_SHARE = 1.5


class Domain(Keys):
    mask: str | None = None
    tissue: str | None = None
    grey_ratio: float = Field(GREY_RATIO, gt=0, le=1)
    shape: Shape | None = None
    spacing: Lengths | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        given = bool(self.mask or self.tissue), bool(self.shape), bool(self.spacing)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give a `mask` or `tissue` image, or else `shape` and `spacing`")
        if self.shape and len(self.shape) < 2:
            raise ValueError("`shape` needs 2 or 3 numbers")
        return self


class Start(Keys):
    image: str | None = None
    centre: list[float] | None = None
    radius: PositiveFloat | None = None
    density: float = Field(1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.image) == bool(self.radius) or (self.image and self.centre):
            raise ValueError("give an `image`, or else a `radius`, with a `centre` if you like")
        return self


class Radiation(common.Fractions):
    dose_map: str | None = None
    full_dose: PositiveFloat = 1.0


class Setup(common.Setup):
    domain: Domain
    start: Start
    radiotherapy: Radiation | None = None
    chemotherapy: Course | None = None
    refine: Refine = 1.0


def simulate_glioma(config: Config, seed: int) -> Simulation:
    setup = config.checked(Setup)
    stiffening = any(name.startswith("tumor_") for name in setup.parameters)
    model = Glioma(
        setup.model,
        setup.refine,
        stiffening=stiffening and Glioma(setup.model).mechanical,
        radiotherapy=setup.radiotherapy is not None,
        chemotherapy=setup.chemotherapy is not None,
    )
    params = read_parameter_values(config, setup.parameters, model)
    images = DomainImages(config, setup)
    scenario, backdrop = build_scenario(setup, images, model.mechanical)
    part = model.within_reach(params, scenario)
    fields = None if part is scenario else call_on_best_device(_compute_fields, model, params, part)
    if fields is None or np.isnan(fields).any():  # the tumor may have reached the cut
        part, fields = scenario, common.run_solver(config, _compute_fields, model, params, scenario)
    grid = images.grid
    size, unit = ("area", "mm²") if grid.values.ndim == 2 else ("volume", "mm³")
    series = {
        "time": np.asarray(scenario.days),
        size: fields.sum(1) * grid.voxel_size,
        "peak": fields.max(1),
    }
    tumor = np.stack([np.clip(part.grid.to_image(f), 0, 1).astype(np.float32) for f in fields])
    shown = Fields({"tumor": tumor}, grid.spacing, "mm", grid=grid, backdrop=backdrop)
    units = {size: unit, "peak": "volume fraction"}
    return Simulation(
        model, params, pd.DataFrame(series), units, "days", shown, images.read, images.warnings
    )


def _compute_fields(model: Glioma, params: Params, scenario: Scenario) -> Any:
    return model.solve(params, scenario, lambda phi: phi)


class DomainImages:
    """Reads the configuration's images, all on the domain's grid."""

    def __init__(self, config: Config, setup: Setup) -> None:
        self.config, domain, radiation = config, setup.domain, setup.radiotherapy
        paths = {
            "domain.mask": domain.mask,
            "domain.tissue": domain.tissue,
            "start.image": setup.start.image,
            "radiotherapy.dose_map": radiation.dose_map if radiation else None,
        }
        images: dict[str, Image] = {}
        for key, path in paths.items():
            if path:
                with self._name_key_in_errors(key):
                    images[key] = read_image(config.path(path))
        shape = domain.shape or next(iter(images.values())).values.shape
        remedy = "Use larger voxels, a smaller `domain`, or fewer `time.reports`."
        require_memory(shape, _IMAGES_TO_SET_UP + len(setup.time.times), remedy)
        if domain.shape and domain.spacing:
            sizes = common.broadcast_to_axes(config, "domain.spacing", domain.spacing, len(shape))
            images = {"domain.shape": read_image(np.ones(shape, np.float32), "box", sizes)} | images
        with self._name_key_in_errors("domain"):
            self.read, self.warnings = unify_geometry(list(images.values()))
        images, self.grid = dict(zip(images, self.read, strict=True)), self.read[0]
        for key, image in images.items():
            with self._name_key_in_errors(key):
                image.require_grid_of(self.grid)
        mask, self.labels, self.start, self.dose_map = map(images.get, paths)
        if mask:
            with self._name_key_in_errors("domain.mask"):
                check_brain_mask(mask)
        if self.labels:
            with self._name_key_in_errors("domain.tissue"):
                self.warnings += check_tissue_labels(self.labels, mask)
                self.labels = standardize_tissue_labels(self.labels)
        self.domain = (mask or self.labels or self.grid).values > 0
        if self.start:
            (self.start,), label_warnings = select_tumor_labels([self.start])
            self.warnings += label_warnings
            with self._name_key_in_errors("start.image"):
                check_tumor_values(self.start)
                if setup.start.density == 1:  # a lower one makes a uniform initial field
                    reject_brain_mask(self.start, self.domain)

    @contextmanager
    def _name_key_in_errors(self, key: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise self.config.refusal(key, f"cannot be used. {error}") from error


def build_scenario(
    setup: Setup, images: DomainImages, mechanics: bool
) -> tuple[Scenario, np.ndarray]:
    """The scenario, and an image of the anatomy."""
    domain, tissue = images.domain, None
    if images.labels:
        tissue = relative_diffusivity(images.labels, setup.domain.grey_ratio) * domain
    start = setup.start.density * _build_initial_image(
        setup.start, images, domain if tissue is None else tissue
    )
    if tissue is not None:
        tissue = np.where((start > 0) & (tissue == 0), setup.domain.grey_ratio, tissue)
    radiation, drug = setup.radiotherapy, setup.chemotherapy
    scenario = Scenario(
        domain | (start > 0),
        start,
        images.grid.spacing,
        setup.time.times,
        mechanics=mechanics and "iterative",
        tissue=tissue,
        fractions=radiation.by_day if radiation else None,
        dose_map=_dose_map(radiation, images) if radiation else None,
        drug_doses=drug.by_day if drug else None,
    )
    return scenario, domain * 1.0 if tissue is None else np.sqrt(tissue)


def _build_initial_image(start: Start, images: DomainImages, allowed: np.ndarray) -> np.ndarray:
    config, grid = images.config, images.grid
    if image := images.start:
        if not image.values.any():
            raise config.refusal("start.image", "is empty. Mark the tumor in it.")
        return np.minimum(image.values, 1).astype(float)
    axes = [axis for axis, n in enumerate(grid.shape) if n > 1]
    centre = (np.array(grid.values.shape) - 1) / 2
    if start.centre is not None:
        if len(start.centre) != len(axes):
            raise config.refusal("start.centre", f"needs {len(axes)} coordinates, in mm.")
        offset = start.centre - grid.affine[axes, 3]
        centre = np.linalg.solve(grid.affine[np.ix_(axes, axes)], offset)
    places = zip(np.ogrid[tuple(map(slice, grid.values.shape))], centre, grid.spacing, strict=True)
    distance = np.sqrt(sum(((at - middle) * step) ** 2 for at, middle, step in places))
    ball = np.clip(0.5 + (start.radius - distance) / min(grid.spacing), 0, 1) * (allowed > 0)
    if not ball.any():
        raise config.refusal(
            "start.centre",
            "and `start.radius` cover no voxel of tissue. Give the centre in the "
            "image's own coordinates in mm, and a radius of a voxel or more.",
        )
    return ball


def _dose_map(radiation: Radiation, images: DomainImages) -> np.ndarray | None:
    if not (image := images.dose_map):
        return None
    shares = image.values / radiation.full_dose
    if shares.min() < 0 or shares.max() > _MAX_DOSE_SHARE:
        raise images.config.refusal(
            "radiotherapy.dose_map",
            f"runs from {image.values.min():g} to {image.values.max():g}. Set "
            "`radiotherapy.full_dose` to the value that stands for the whole of each `dose`.",
        )
    return shares
