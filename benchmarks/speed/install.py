"""Install from a wheel and from a local git URL, each into a new environment, and run the demo outside the checkout.

    python -m benchmarks.speed.install

Both are built from the last commit.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.measurement import ROOT, measure_command, print_header, print_row

UV = [sys.executable, "-m", "uv", "--quiet"]


def main() -> None:
    print_header("Installed from", "Installation", "Demo, with nothing compiled yet")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        measure_command("git", "clone", ROOT, directory / "clone")
        measure_command(*UV, "build", "--wheel", "--out-dir", directory, directory / "clone")
        sources = {"wheel": next(directory.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        for kind, source in sources.items():
            environment = directory / kind
            measure_command(*UV, "venv", "--python", sys.executable, environment)
            installation = measure_command(*UV, "pip", "install", "--python", environment, source)
            demo = measure_command(environment / "bin" / "smokecal", "demo", cwd=environment)
            if not Path(demo.output.splitlines()[-1]).is_file():
                sys.exit(f"The demo from the {kind} named no page:\n{demo.output}")
            print_row(kind, f"{installation.seconds:.0f} s", demo)


if __name__ == "__main__":
    main()
