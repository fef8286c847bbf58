"""The desk's start and its responses, for an output directory that has an issue with maps. It stores no decision.

    python -m benchmarks.speed.desk CONFIG OUTPUT_DIRECTORY

`benchmarks.speed.commands` makes the same measurements on its simulated issues.
"""

import argparse
import html
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil

from benchmarks.measurement import SMOKECAL_COMMAND, ResourceUsage, build_environment, print_header, print_row


def time_desk(command: list[str]) -> Iterator[tuple[str, ResourceUsage]]:
    """Start the `desk` command, and yield the wall time, and the server's CPU time and memory, of each request."""
    opener = build_opener(ProxyHandler({}))
    arguments = [*command, "--port", "0", "--no-browser"]
    with psutil.Popen(arguments, env=build_environment(), stdout=subprocess.PIPE, text=True) as server:

        def measure_action(action: Callable[[], str]) -> ResourceUsage:
            wall_start = time.perf_counter()
            cpu_start = sum(server.cpu_times()[:2])
            output = action()
            cpu_seconds = sum(server.cpu_times()[:2]) - cpu_start
            return ResourceUsage(time.perf_counter() - wall_start, cpu_seconds, server.memory_info().rss / 1e9, output)

        def read_address() -> str:
            return next(line for line in server.stdout if line.startswith("http")).strip()

        def fetch_page(url: str) -> str:
            with opener.open(url) as response:
                return response.read().decode()

        try:
            start = measure_action(read_address)
            yield "desk, to its address", start
            page = measure_action(partial(fetch_page, start.output))
            yield "desk, the first page", page
            with opener.open(start.output) as response:
                issue_url = response.url
            paths = {"the page again": "", "the map's data": "map.json", "polling": "revision"}
            for kind in ("place", "zone", "monitor"):
                key = html.unescape(re.search(rf'data-key="({kind}:[^"]+)"', page.output)[1])
                paths[f"a {kind}"] = f"area?{urlencode({'key': key})}"
            for name, path in paths.items():
                yield f"desk, {name}", measure_action(partial(fetch_page, issue_url + path))
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("output_directory")
    arguments = parser.parse_args()
    print_header("Work", "Time", "Server's CPU")
    for name, usage in time_desk([*SMOKECAL_COMMAND, "desk", arguments.config, "--out", arguments.output_directory]):
        print_row(name, f"{usage.seconds:.2f} s", f"{usage.cpu_seconds:.2f} s")


if __name__ == "__main__":
    main()
