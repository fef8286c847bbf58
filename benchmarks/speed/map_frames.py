"""The time to draw an hourly side-by-side map, against a new matplotlib figure for each frame with the same content.

    python -m benchmarks.speed.map_frames [--frames 12]

The issue is simulated, on a grid of Washington's size. Both write PNG files of the same size in pixels. smokecal's
time includes all its setup; matplotlib receives its boundaries and cells already projected.
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.measurement import print_header, print_row
from smokecal.calibrate.distribution import Predictive
from smokecal.configs.loading import load_settings
from smokecal.flows import cycle
from smokecal.flows.demo.simulation import Scenario, simulate
from smokecal.maps.geography.atlas import load_boundaries
from smokecal.maps.geography.places import load_towns
from smokecal.maps.images.render import MapRenderer
from smokecal.maps.outlook.products import ForecastProducts
from smokecal.maps.scales import build_raw_scale


def create_renderer(directory):
    """Run one cycle on simulated inputs, and return a renderer for every hour of its issue."""
    scenario = Scenario(days=4, first_run_day=2)
    settings = load_settings(simulate(directory, scenario))
    output = settings.output.model_copy(update={"pictures": ("hourly",), "picture_every": 1})
    settings = settings.model_copy(update={"output": output})
    with mock.patch.object(cycle, "write_products", wraps=cycle.write_products) as writer:
        cycle.run_cycle(settings, directory / "out", scenario.init_times[-1], maps=False)
    issue = writer.call_args.args[0]
    load_boundaries(directory / "out", issue.cells.bounds)
    return MapRenderer(ForecastProducts(issue, settings, directory / "out"))


def time_matplotlib(renderer, frame_count, size, directory):
    """Return the seconds for each frame of `size` pixels."""
    issue = renderer.issue
    project = renderer.panel.to_pixels
    boundaries = load_boundaries(renderer.products.output_directory, issue.cells.bounds)
    lines = [project(line) for line in boundaries.counties + boundaries.shores + boundaries.states]
    towns = load_towns(renderer.settings, renderer.products.output_directory)
    town_positions = project(towns[["longitude", "latitude"]])
    monitor_positions = project(renderer.panel.monitors[["longitude", "latitude"]])
    centers = np.stack(np.meshgrid(issue.grid.lon, issue.grid.lat), -1).reshape(-1, 2)
    x, y = project(centers).T.reshape(2, *issue.cells.shape)
    fields = renderer.products.grid.read()
    medians = Predictive(fields.log_quantile).log_quantile_at(0.5)
    scale = build_raw_scale(renderer.settings.output, "smoke")
    style = {"cmap": ListedColormap(scale.colors), "norm": BoundaryNorm([-9, *scale.breaks, 99], len(scale.colors))}

    def draw_frame(lead):
        figure = Figure(np.divide(size, 100), dpi=100)
        panels = figure.subplots(1, 2)
        for axes, field in zip(panels, (np.log1p(fields.pm25_raw[lead]), medians[lead]), strict=True):
            mesh = axes.pcolormesh(x, y, field.values, **style)
            axes.add_collection(LineCollection(lines, colors="black", linewidths=0.5))
            axes.scatter(*monitor_positions.T, c="white", edgecolors="black")
            for name, position in zip(towns.name, town_positions, strict=True):
                axes.text(*position, name)
            axes.set(title="PM2.5", aspect="equal", ylim=(y.max(), y.min()), xticks=[], yticks=[])
        figure.colorbar(mesh, ax=panels, orientation="horizontal", label=scale.title)
        figure.suptitle(str(issue.times[lead]))
        figure.savefig(directory / f"matplotlib_{lead}.png")

    draw_frame(0)  # loads the fonts
    start_seconds = time.perf_counter()
    for lead in range(frame_count):
        draw_frame(lead)
    return (time.perf_counter() - start_seconds) / frame_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=12, help="the number of frames that matplotlib draws")
    frame_count = parser.parse_args().frames
    with tempfile.TemporaryDirectory() as name:
        renderer = create_renderer(Path(name))
        directory = Path(name) / "maps"
        start_seconds = time.perf_counter()
        for task in MapRenderer(renderer.products).list_tasks(directory):
            task()
        seconds = (time.perf_counter() - start_seconds) / len(renderer.issue.times)
        with Image.open(next(directory.glob("hourly_*.png"))) as image:
            size = image.size
        baseline_seconds = time_matplotlib(renderer, frame_count, size, directory)
    print_header("Frame", "smokecal", "New matplotlib figure", "Ratio", "Target")
    times = f"{seconds * 1000:.0f} ms", f"{baseline_seconds * 1000:.0f} ms"
    print_row(f"{size[0]} x {size[1]} pixels", *times, f"{baseline_seconds / seconds:.1f}x", "5x")


if __name__ == "__main__":
    main()
