"""The manual's key tables and TOML examples against the settings classes."""

import re
import tomllib
from pathlib import Path

import pytest

from smokecal.configs.loading import iter_known_keys, load_settings
from smokecal.configs.settings import Settings
from smokecal.flows.demo.simulation import simulate

DOCS_DIRECTORY = Path(__file__).resolve().parents[2] / "docs"
INLINE_TABLE_KEYS = {("output", "links"), ("exposure", "no_fire")}  # documented in one row, with their fields


def read_examples(page):
    return re.findall(r"```toml\n(.*?)```", (DOCS_DIRECTORY / page).read_text("utf-8"), re.DOTALL)


def parse_examples(page):
    return [tomllib.loads(example) for example in read_examples(page)]


def parse_documented_defaults():
    """Return the default of each key in the `| Key |` tables under headings such as "## `[region]`"."""
    defaults = {}
    for page in DOCS_DIRECTORY.glob("*.md"):
        for table, section in re.findall(r"## `\[+([\w.]+)\]+`\n(.*?)(?=\n## |\Z)", page.read_text("utf-8"), re.DOTALL):
            rows = "".join(re.findall(r"(?m)^\| Key \|.*\n(?:\|.*\n?)+", section))
            for keys, default in re.findall(r"(?m)^\| (`.*?`) \| (.*?) \|", rows):
                defaults |= {(*table.split("."), key): default for key in re.findall(r"\w+", keys)}
    return defaults


def test_documented_keys_are_exactly_the_accepted_keys():
    keys = {key for key in iter_known_keys() if key[:-1] not in INLINE_TABLE_KEYS}
    assert set(parse_documented_defaults()) == keys - {key[:-1] for key in keys}


def test_documented_defaults_match_the_settings():
    minimal = parse_examples("configuration.md")[0]
    explicit = parse_examples("configuration.md")[0]
    for (*tables, key), default in parse_documented_defaults().items():
        if re.fullmatch("`[^`]*`", default) and tables != ["monitors"]:
            table = explicit
            for name in tables:
                table = table.setdefault(name, {})
            table |= tomllib.loads(f"{key} = {default.strip('`')}")
    expected = Settings(directory=DOCS_DIRECTORY, **minimal).model_dump()
    assert Settings(directory=DOCS_DIRECTORY, **explicit).model_dump() == expected


@pytest.mark.parametrize(
    "page", ["alerts", "configuration", "feeds", "forecasts", "monitors", "page", "publishing", "quality", "review"]
)
def test_toml_examples_are_valid(page):
    examples = parse_examples(f"{page}.md")
    assert examples
    for example in examples:
        settings = Settings(directory=DOCS_DIRECTORY, **(parse_examples("configuration.md")[0] | example))
        assert set(settings.model_dump(by_alias=True, exclude_unset=True)) >= set(example)


def test_tutorial_lines_extend_the_demo_configuration(tmp_path):
    config = simulate(tmp_path / "simulated")
    (appended_lines,) = read_examples("tutorial.md")
    config.write_text(config.read_text() + appended_lines)
    settings = load_settings(config)
    assert settings.operations.review
    assert settings.operations.simulated
    assert settings.resolve(settings.output.dir).resolve() == tmp_path.resolve()
