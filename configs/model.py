"""The `[model]` and `[model.thesis]` tables."""

import hashlib
import zipfile
from datetime import timedelta
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_serializer, field_validator
lazy import numpy as np

from smokecal.configs.base import Duration, Section
from smokecal.configs.errors import InputError
from smokecal.configs.hyperparameters import PRETRAINED_DIRECTORY, SHIPPED, Hyperparameters
from smokecal.configs.timestamps import HOUR

WEIGHTS_VERSION = 3
MAX_WEIGHTS_BYTES = 2**26
# The arrays that a weights file of each version must hold.
_REQUIRED_ARRAYS = {
    1: frozenset({"names", "centre", "scale", "step_0", "step_1"}),
    **dict.fromkeys((2, 3), frozenset({"names", "mean", "scale", "location_0", "context", "lead_0", "lead_1"})),
}


class ThesisSettings(Section):
    """The first four keys select a variant of Table 4.3, and the last four set the chains' number and length."""

    covariates: Literal["nearest", "rings"] = "rings"
    coefficients: Literal["constant", "spatial"] = "spatial"
    effects: Literal["linear", "spline"] = "spline"
    residuals: Literal["independent", "spatial"] = "spatial"
    autoregressive: bool = True

    chains: int = Field(default=4, ge=2, le=16)
    warmup: int = Field(default=120, ge=40, le=10_000)
    draws: int = Field(default=125, ge=20, le=2_000)  # stored from each chain
    max_draws: int = Field(default=1_000, ge=0, le=100_000)  # the most steps of an unconverged chain


class WeightsFile(BaseModel):
    """A file of post-processor weights: the shipped one, or one written by `smokecal learn`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    path: Path | None = None  # None for the shipped file
    digest: str = ""  # of the contents, so that a changed file invalidates cached results

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Validate the file at `path`, and record its digest."""
        arrays = cls(path=path).read()[1]
        return cls(
            path=path, digest=hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).hexdigest()[:16]
        )

    def read(self) -> tuple[int, dict[str, np.ndarray]]:
        """Return the format version and the arrays of the file."""
        path = self.path or PRETRAINED_DIRECTORY / "shape.npz"
        remedy = "Set [model] shape to a file written by `smokecal learn`, or remove the key."
        try:
            with zipfile.ZipFile(path) as archive:
                if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_WEIGHTS_BYTES:
                    raise ValueError(f"it holds {size:,} bytes, and the limit is {MAX_WEIGHTS_BYTES:,}")
            with np.load(path, allow_pickle=False) as stored:
                arrays = dict(stored)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{path}: the file cannot be read ({error}). {remedy}") from None
        version = arrays.pop("shape_version", np.zeros(())).tolist()
        if version not in list(_REQUIRED_ARRAYS) or not arrays.keys() >= _REQUIRED_ARRAYS[version]:
            raise InputError(f"{path}: it is not a weights file of version 1 to {WEIGHTS_VERSION}. {remedy}")
        return version, arrays


class ModelSettings(Section):
    preset: Literal["operational", "thesis"] = "operational"
    window: Duration = timedelta(days=30)
    refit_every: Duration = timedelta(hours=24)
    seed: int = Field(default=0, ge=0)
    thesis: ThesisSettings = ThesisSettings()
    hyperparameters: Hyperparameters = SHIPPED  # configured as the path of a file
    shape: WeightsFile = WeightsFile()  # likewise

    @field_validator("hyperparameters", mode="before")
    @classmethod
    def _load_hyperparameters(cls, value: object) -> object:
        return Hyperparameters.load(Path(value), SHIPPED) if isinstance(value, str | Path) else value

    @field_validator("shape", mode="before")
    @classmethod
    def _load_weights(cls, value: object) -> object:
        return WeightsFile.from_path(Path(value)) if isinstance(value, str | Path) else value

    @field_validator("window", "refit_every")
    @classmethod
    def _check_whole_hours(cls, value: timedelta) -> timedelta:
        if value < HOUR or value % HOUR:
            raise ValueError('must be a whole number of hours, such as "24h" or "30d"')
        return value

    @field_serializer("window", "refit_every", when_used="json")
    def _format_hours(self, value: timedelta) -> str:
        return f"{value // HOUR}h"
