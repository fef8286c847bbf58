"""`report.html`: the verification report, as one file that needs no network."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

lazy from jinja2 import Environment, FileSystemLoader, StrictUndefined

from smokecal.calibrate.aggregation import MONITOR_RADIUS_KM
from smokecal.calibrate.verification.scores import CLEAN_AIR_LIMIT, MIN_BOOTSTRAP_DAYS
from smokecal.configs.settings import SENSITIVE_GROUPS_THRESHOLD
from smokecal.ingest.common.executors import Executor, run_in_threads
from smokecal.ingest.common.files import write_atomically
from smokecal.maps.report import figures, summary, tables


def write_report(path: Path, contents: summary.ReportContents, executor: Executor) -> None:
    """Write the report to `path` as one self-contained HTML file. `executor` draws its figures."""
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    tasks: list[Callable[[], Any]] = [
        partial(figures.render_figures, contents, executor),
        partial(environment.get_template, "report.html"),
        partial(figures.build_site_charts, contents),
        partial(summary.format_verdict, contents),
        partial(summary.list_findings, contents),
    ]
    # One thread waits for the figures while the other prepares the rest.
    images, template, charts, verdict, findings = run_in_threads(*tasks, max_workers=2)
    html = template.render(
        report=contents,
        verdict=verdict,
        findings=findings,
        tables=tables,
        images=images,
        charts=charts,
        chart_width=figures.CHART_WIDTH,
        chart_height=figures.CHART_HEIGHT,
        threshold=SENSITIVE_GROUPS_THRESHOLD,
        warning_level=summary.WARNING_LEVEL,
        clean_air_limit=CLEAN_AIR_LIMIT,
        monitor_radius_km=MONITOR_RADIUS_KM,
        min_bootstrap_days=MIN_BOOTSTRAP_DAYS,
        min_reliability_count=figures.MIN_RELIABILITY_COUNT,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8")
