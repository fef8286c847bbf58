"""Third-party data for the benchmarks and for the tests against independent results.

    python -m benchmarks.reference_data

The data are read from ../shared/data, beside the checkout, if it exists. Otherwise this command downloads those that
can be rebuilt from a pinned commit into benchmarks/work/data, and keeps only tables with the expected checksum.
"""

import hashlib
import io
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

lazy import httpx
lazy import pandas as pd
lazy import rdata

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
DOWNLOAD_DIRECTORY = Path(__file__).resolve().parent / "work" / "data"
SERVER_URL = "https://raw.githubusercontent.com"


def convert_los_angeles_pairs(content: bytes) -> bytes:
    """Return a table of pairs. The source labels an hour by its start, with each model's value for the next hour."""
    source = pd.read_csv(io.BytesIO(content), index_col=0, parse_dates=True).tz_localize(None).asfreq("h")
    pairs = pd.DataFrame({"site": "Los Angeles", "latitude": 33.985, "longitude": -118.122}, source.index)
    pairs["observed"] = source["airnow_pm25_obs_ug_m3"]
    for model in ("naqfc", "geoscf", "cams"):
        pairs[f"forecast_{model}"] = source[f"{model}_pm25_fcst_tplus1_ug_m3"].shift()
    return pairs.shift(freq="h").iloc[:-1].round(3).to_csv(index_label="time").encode()


def _read_washington(content: bytes) -> tuple[pd.DataFrame, pd.DataFrame]:
    with warnings.catch_warnings(action="ignore"):  # about R classes that are plain lists and numbers here
        monitors = rdata.read_rda(io.BytesIO(content))["Northwest_Megafires"]
    meta = monitors["meta"].query("stateCode == 'WA'")
    data = monitors["data"]
    hours = pd.to_datetime(data["datetime"].to_numpy(float), unit="s").strftime("%Y-%m-%dT%H:%M:%SZ")
    return meta, data[list(meta["monitorID"])].set_axis(hours)


def convert_washington_sites(content: bytes) -> bytes:
    meta = _read_washington(content)[0].rename(columns={"monitorID": "deviceDeploymentID", "siteName": "locationName"})
    columns = ["deviceDeploymentID", "locationName", "longitude", "latitude", "elevation", "stateCode", "timezone"]
    return meta[columns].to_csv(index=False, na_rep="NA").encode()


def convert_washington_readings(content: bytes) -> bytes:
    return _read_washington(content)[1].to_csv(index_label="datetime", na_rep="NA", float_format="%g").encode()


@dataclass(frozen=True)
class Origin:
    """The source of one table, at a pinned commit."""

    url_path: str  # owner/repository/commit/path
    sha256: str  # of the converted table
    convert: Callable[[bytes], bytes] = bytes


MEGAFIRES_PATH = "MazamaScience/PWFSLSmoke/22e529b2a1d142cdb940661c5ac6ba670a749a34/data/Northwest_Megafires.RData"
UTAH_PATH = "MazamaScience/air-monitor/0467e11b5c62a903d67aea82208c04ab8b8b30a6/tests"
ORIGINS = {
    "wa2015/monitors_meta.csv": Origin(
        MEGAFIRES_PATH, "166525ce667503794ccfeac5aa746f11e4ea758afe03082d17090204eb9f9e46", convert_washington_sites
    ),
    "wa2015/monitors_data.csv": Origin(
        MEGAFIRES_PATH, "319b65b9b1840152e656a165eade06335874a36856d1f9f5334be19f035d0f2d", convert_washington_readings
    ),
    "pairs/los_angeles_2023.csv": Origin(
        "ernjg/67830-pm25/fe2e15965c11a68aa4596e8c3114ac4f78ec8ce8/data/2023_combined_plus_naqfc_cams.csv",
        "51b138c546d8e5df808d3ce09a1376fc6e9275b12e9a66899ef8b8d29939b380",
        convert_los_angeles_pairs,
    ),
    "feeds/airfire_utah_meta.csv": Origin(
        f"{UTAH_PATH}/test_meta.csv", "8891fa041b56858db3f14334b78649f95277ed45b687351124962a4ce0bfff8f"
    ),
    "feeds/airfire_utah_data.csv": Origin(
        f"{UTAH_PATH}/test_data.csv", "4532ac8439660fb34e541cbb86e122c0d769208d31540c1fa5e41e2813882257"
    ),
    "models/engel.csv": Origin(
        "statsmodels/statsmodels/bc228e1a89cddd43a3cb31d28b72e36b4d217bae/statsmodels/datasets/engel/engel.csv",
        "0dd466f7aa234a3f2879972c3959ad1d45db3e052dde8e51e9d8483d386de97c",
    ),
}


def compute_checksum(table: bytes) -> str:
    """Return the SHA-256 of a CSV table's values to three decimals, whatever their quoting and number format."""
    values = pd.read_csv(io.BytesIO(table)).to_csv(index=False, float_format="%.3f", lineterminator="\n")
    return hashlib.sha256(values.encode()).hexdigest()


def download_table(
    name: str, origin: Origin, directory: Path = DOWNLOAD_DIRECTORY, server_url: str = SERVER_URL
) -> Path:
    """Download and convert one table, and return its path. Raises ValueError if its checksum differs."""
    response = httpx.get(f"{server_url}/{origin.url_path}", follow_redirects=True, timeout=60).raise_for_status()
    table = origin.convert(response.content)
    if compute_checksum(table) != origin.sha256:
        raise ValueError(f"{origin.url_path} does not give the table that the figures were measured on")
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    (directory / name).write_bytes(table)
    return directory / name


def get_data_path(name: str) -> Path:
    """Return a file or directory of the reference data. The FileNotFoundError states whether it can be downloaded."""
    path = (SHARED_DIRECTORY if SHARED_DIRECTORY.is_dir() else DOWNLOAD_DIRECTORY) / name
    if not path.exists():
        is_downloadable = any(Path(table_name).is_relative_to(name) for table_name in ORIGINS)
        remedy = (
            "`python -m benchmarks.reference_data` downloads it"
            if is_downloadable
            else "it cannot be rebuilt from its origin"
        )
        raise FileNotFoundError(f"{name} is not in {SHARED_DIRECTORY}, and {remedy}")
    return path


def main() -> int:
    if SHARED_DIRECTORY.is_dir():
        print(f"The data are read from {SHARED_DIRECTORY}.")
        return 0
    status = 0
    for name, origin in ORIGINS.items():
        try:
            print(download_table(name, origin))
        except (httpx.HTTPError, ValueError, KeyError) as error:
            status = 1
            print(f"{name} was not written: {error}", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
