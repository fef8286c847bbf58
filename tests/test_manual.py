"""The documentation's links, file names and command options are valid."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from smokecal.flows.cli import app

ROOT = Path(__file__).resolve().parents[1]
DOC_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = sorted(ROOT.glob("*.md")) + DOC_PAGES


def read_without_code(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors of the page's headings as GitHub forms them: a repeated one gains a number."""
    headings = re.findall(r"(?m)^#+ (.*)", read_without_code(page))
    names = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{count}" if (count := names[:index].count(name)) else name for index, name in enumerate(names)}


def iter_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_without_code(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_exist(page):
    broken = [
        (target.name, anchor)
        for target, anchor in iter_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_files_and_benchmarks_exist(page):
    directories = "benchmarks|calibrate|configs|features|flows|ingest|maps|tests"
    paths = re.findall(rf"(?<![\w/])(?:{directories})/[a-z_/]+\.(?:py|toml)", page.read_text("utf-8"))
    modules = re.findall(r"(?<![\w/])benchmarks(?:\.(?!md\b)[a-z_]+)+", page.read_text("utf-8"))
    paths += [module.replace(".", "/") + ".py" for module in modules]
    assert [name for name in paths if not (ROOT / name).exists()] == []


def test_readme_links_to_every_page():
    assert set(DOC_PAGES) - {target for target, _ in iter_links(ROOT / "README.md")} == set()


def test_every_command_is_documented_with_valid_options():
    text = "\n".join(page.read_text("utf-8") for page in [ROOT / "README.md", *DOC_PAGES])
    for name, command in get_command(app).commands.items():
        examples = re.findall(rf"(?:smokecal|make) {name}\b([^`&\n]*)", text)
        options = {option for parameter in command.params for option in parameter.opts + parameter.secondary_opts}
        assert examples, name
        assert set(re.findall(r"--[\w-]+", " ".join(examples))) <= options | {"--help"}, name
