"""The entry point that writes all products of an issue."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from smokecal.configs.settings import Settings
from smokecal.ingest.common.executors import limit_blas_threads, run_in_threads
from smokecal.ingest.common.files import PARTIAL_PREFIX
from smokecal.maps.issue import Issue
from smokecal.maps.outlook import OfficialOutlook
from smokecal.maps.outlook.official import write_outlook
from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.streaming import GraphOptions
from smokecal.maps.writers.tables import write_tables

# A run without maps does not import the plotting and GIS libraries.
lazy from smokecal.maps.images.pdf import write_pdfs
lazy from smokecal.maps.images.render import MapRenderer
lazy from smokecal.maps.page.payload import PagePayload
lazy from smokecal.maps.page.rendering import write_page
lazy from smokecal.maps.writers.gis import write_gis


def write_products(
    issue: Issue,
    settings: Settings,
    directory: Path,
    *,
    maps: bool,
    output_directory: Path | None = None,
    scheduler: str | None = None,
) -> OfficialOutlook:
    """Write the products of `issue` into `directory`, and return its official outlook.

    Parameters
    ----------
    issue
        The forecast and the forecaster's edits.
    settings
        The configuration.
    directory
        The issue's directory.
    maps
        Whether to write the page, the images and the GIS files besides the data files.
    output_directory
        Holds the earlier issues and the cached geography. The default is the parent of `directory`.
    scheduler
        The address of the dask cluster that computes the grid, or None for this process's threads.
    """
    # Named as a temporary file, so that the next cycle deletes it if this one is killed.
    prefix = f"{PARTIAL_PREFIX}{uuid4().hex}-"
    directory.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix=prefix, dir=directory.parent, ignore_cleanup_errors=True) as tile_directory,
        limit_blas_threads(),
    ):
        options = GraphOptions(directory / "calibrated.nc", Path(tile_directory).absolute(), scheduler, maps)
        products = ForecastProducts(issue, settings, output_directory or directory.parent, options)
        tasks: list[Callable[[], None]] = [
            partial(write_tables, products, directory),
            partial(write_outlook, products.outlook, products.zones.outlines, settings.output.palette, directory),
        ]
        if maps:
            payload = PagePayload(products, directory)
            run_in_threads(*_list_map_tasks(products, directory), *payload.list_tasks(), *tasks)
            write_page(payload)
        else:
            run_in_threads(*tasks)
    return products.outlook


def _list_map_tasks(products: ForecastProducts, directory: Path) -> list[Callable[[], None]]:
    """Return independent tasks that write the GIS files, the images and the PDFs.

    The order makes the GIS files, which mostly hold the GIL, run beside the images, which mostly release it.
    """
    output = products.settings.output
    renderer = MapRenderer(products)
    tasks: list[Callable[[], None]] = [partial(write_gis, products, directory / "gis")] if output.gis else []
    tasks += renderer.list_tasks(directory / "maps")
    if "outlook" in output.pictures:
        tasks.append(partial(write_pdfs, renderer, directory / "maps"))
    return tasks
