"""The examples and the key table in docs/outputs.md."""

import re
import tomllib
from pathlib import Path

import pytest
from pydantic import ValidationError

from smokecal.configs.settings import OutputSettings

PAGE = (Path(__file__).parents[2] / "docs/outputs.md").read_text("utf-8")


def get_code_block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_settings_example_is_valid_and_every_key_is_documented():
    assert OutputSettings(**tomllib.loads(get_code_block("toml"))["output"]).gis == ("geotiff", "kmz")
    assert [key for key in OutputSettings.model_fields if f"| `{key}` |" not in PAGE] == []


@pytest.mark.slow
def test_python_example_runs(published_issue, output_directory, tmp_path, monkeypatch):
    (tmp_path / "output").symlink_to(output_directory)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(get_code_block("python"), namespace)
    assert namespace["chance"][0] == 1
    assert "Wenatchee" in set(namespace["clearing"].name)


@pytest.mark.parametrize("url", ["javascript:alert(1)", "example.org", "file:///etc/hosts"])
def test_links_must_be_web_urls(url):
    with pytest.raises(ValidationError, match="not an http or https URL"):
        OutputSettings(links=[{"title": "Health", "url": url}])
