"""The command line as a whole: help, imports, errors, the demo and the wheel."""

import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from smokecal.configs.errors import InputError
from smokecal.configs.loading import load_settings
from smokecal.configs.settings import OperationsSettings
from smokecal.flows import server
from smokecal.flows.demo import run_demo
from smokecal.flows.demo.simulation import TINY
from smokecal.flows.storage.issues import Manifest, list_issue_directories

ROOT = Path(__file__).parents[2]


def list_imported_modules(*arguments, exit_status=0):
    command = [sys.executable, "-X", "importtime", "-m", "smokecal.flows", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == exit_status, result.stderr
    return set(re.findall(r"\| +(\w+)", result.stderr)), result.stdout


def test_help_lists_every_command_and_imports_no_slow_library():
    modules, stdout = list_imported_modules("--help")
    assert not modules & {"numpy", "pandas", "pydantic", "prefect"}
    for command in ("demo", "init", "inspect", "run", "serve", "backfill", "status", "evaluate", "model", "desk"):
        assert f"\n  {command} " in stdout


@pytest.mark.parametrize(
    "usage", ["init [OPTIONS] [PRESET]", "evaluate [OPTIONS] [CONFIG]", "learn [OPTIONS] [FILE]..."]
)
def test_usage_marks_optional_and_repeated_arguments_once(run_cli, usage):
    assert run_cli(usage.split()[0], "--help")[1].splitlines()[0].endswith(usage)


def test_version_option(run_cli):
    assert run_cli("--version")[:2] == (0, f"smokecal {version('smokecal')}\n")


def test_later_cycle_imports_neither_prefect_nor_matplotlib(issued_case):
    modules, _ = list_imported_modules("run", issued_case.config, "--issue-time", "2024-08-05T07", "--no-maps")
    assert "smokecal" in modules
    assert not modules & {"prefect", "matplotlib", "sklearn", "arviz", "distributed", "geopandas"}


def test_status_imports_no_numerical_library(shared_issued_case):
    modules, stdout = list_imported_modules("status", shared_issued_case.config, exit_status=1)
    assert stdout.startswith("STALE, mode: normal")
    assert not modules & {"numpy", "pandas"}


def test_server_is_found_in_the_environment_or_the_active_profile(tmp_path, monkeypatch):
    assert not server.get_api_url()
    (tmp_path / "prefect").mkdir()
    (tmp_path / "prefect" / "profiles.toml").write_text(
        'active = "work"\n[profiles.work]\nPREFECT_API_URL = "http://127.0.0.1:4200/api"\n[profiles.alone]\n'
    )
    assert server.get_api_url()
    monkeypatch.setenv("PREFECT_PROFILE", "alone")
    assert not server.get_api_url()
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:4200/api")
    assert server.get_api_url()


def test_output_path_below_a_file_is_refused(simulated_case, run_cli):
    exit_status, _, stderr = run_cli("run", simulated_case.config, "--out", simulated_case.config / "below")
    assert exit_status == 2
    assert "is a file" in stderr


@pytest.mark.slow
def test_demo_is_labelled_as_simulated(tmp_path, capsys):
    page = run_demo(tmp_path / "demo", TINY)
    (issue,) = list_issue_directories(page.parent)
    assert issue.name in page.read_text()
    assert "simulated" in (issue / "index.html").read_text().lower()
    manifest = Manifest.read(issue)
    assert (manifest.mode, len(manifest.skill)) == ("normal", 3)
    assert "[8/8]" in capsys.readouterr().err


def test_demo_refuses_a_real_output_directory(issued_case):
    with pytest.raises(InputError, match="other than a demo"):
        run_demo(issued_case.output_directory, TINY)


@pytest.mark.slow
def test_wheel_contains_every_module_and_data_file(tmp_path):
    directories = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"].values()
    source = tmp_path / "source"
    for directory in directories:
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {f"smokecal/{path.relative_to(source).as_posix()}" for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, source], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("smokecal/")} == expected


def test_operations_manual_examples_are_valid(simulated_case):
    manual = (ROOT / "docs" / "operations.md").read_text()
    assert all(f"`{key}`" in manual for key in OperationsSettings.model_fields)
    base = simulated_case.config.read_text().partition("[operations]")[0]
    for example in re.findall(r"```toml\n(.*?)```", manual, re.DOTALL):
        simulated_case.config.write_text(base + example)
        load_settings(simulated_case.config)
