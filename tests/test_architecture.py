"""The import rules: layers depend in one direction, and nothing imports in a cycle. Also the naming rules."""

import ast
import re
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
LAYERS = ("configs", "ingest", "features", "calibrate", "maps", "flows")
SHARED_PACKAGE = "smokecal.ingest.common"  # which every layer but `configs` may import
FORBIDDEN_IMPORTS = {
    "configs": ("prefect", "xarray"),
    "ingest": ("prefect",),
    "features": ("prefect", "smokecal.ingest.monitors", "smokecal.ingest.store"),
    "calibrate": ("prefect", "matplotlib", "netCDF4", "pathlib", "smokecal.ingest"),
    "maps": ("prefect", "smokecal.calibrate.mcmc"),
    "flows": (),
}

# Everyday words that have a standard technical term. The first set may not be a part of any name, except in the
# technical phrases; the second may not be a whole name.
FORBIDDEN_WORDS = {
    "asked", "came", "facts", "fewest", "folder", "folders", "found", "heard", "held", "hurry", "kept", "lacking",
    "ours", "own", "patience", "piece", "pieces", "pristine", "said", "seen", "stuff", "taken", "theirs", "thing",
    "things", "told", "tried", "wanted",
}  # fmt: skip
TECHNICAL_PHRASES = re.compile("held_out|is_held|not_found")
FORBIDDEN_NAMES = {
    "ahead", "around", "away", "each", "given", "known", "least", "listed", "made", "mine", "most", "named", "near",
    "plain", "some", "usual", "whole",
}  # fmt: skip


def parse_nodes(source):
    return list(ast.walk(ast.parse(source)))


@pytest.fixture(scope="module")
def syntax_nodes():
    """Every syntax node of each module, by dotted name. The name of a package's module ends in `__init__`."""
    paths = (path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
    return {
        ".".join(("smokecal", *path.with_suffix("").parts)): parse_nodes((ROOT / path).read_bytes()) for path in paths
    }


@pytest.fixture(scope="module")
def import_pairs(syntax_nodes):
    """(importing module, imported dotted name) pairs, including lazy imports and those inside functions."""
    pairs = []
    for module, nodes in syntax_nodes.items():
        for node in nodes:
            if isinstance(node, ast.Import):
                pairs += [(module, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import, which these tests cannot follow"
                pairs += [(module, f"{node.module}.{alias.name}") for alias in node.names]
    return pairs


def is_within(name, *packages):
    return f"{name}.".startswith(tuple(f"{package}." for package in packages))


def select_imports(import_pairs, package):
    selected = [(module, name) for module, name in import_pairs if is_within(module, package)]
    assert selected
    return selected


def resolve_module(name, modules):
    """Return the module that defines the dotted `name`."""
    parent = name.rpartition(".")[0]
    return next(module for module in (name, f"{name}.__init__", parent, f"{parent}.__init__") if module in modules)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_has_no_forbidden_imports(import_pairs, layer):
    later_layers = [f"smokecal.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    allowed = () if layer == "configs" else (SHARED_PACKAGE,)
    assert not [
        (module, name)
        for module, name in select_imports(import_pairs, f"smokecal.{layer}")
        if is_within(name, *later_layers, *FORBIDDEN_IMPORTS[layer], "pickle") and not is_within(name, *allowed)
    ]


@pytest.mark.parametrize(
    ("package", "scope"), [(SHARED_PACKAGE, "smokecal.ingest"), ("smokecal.flows.storage", "smokecal.flows")]
)
def test_base_package_imports_nothing_else_from_its_layer(import_pairs, package, scope):
    names = [name for _, name in select_imports(import_pairs, package)]
    assert not [name for name in names if is_within(name, scope) and not is_within(name, package)]


def test_sibling_modules_and_subpackages_have_no_import_cycles(import_pairs, syntax_nodes):
    """Each import is an edge between the two children of the deepest package that contains both of its ends."""
    dependencies = defaultdict(set)
    for module, name in import_pairs:
        if is_within(name, "smokecal") and (imported := resolve_module(name, syntax_nodes)) != module:
            source = module.split(".")
            target = imported.split(".")
            depth = next(index for index, part in enumerate(source) if part != target[index]) + 1
            dependencies[".".join(source[:depth])].add(".".join(target[:depth]))
    order = list(TopologicalSorter(dependencies).static_order())  # raises CycleError, which lists the cycle
    assert order.index("smokecal.configs") < order.index("smokecal.flows")


def test_class_names_are_unique(syntax_nodes):
    nodes = chain.from_iterable(syntax_nodes.values())
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts
    assert not [name for name, count in counts.items() if count > 1]


def iter_defined_names(nodes):
    """Yield each variable, parameter, attribute, class and function that `nodes` define, in snake case."""
    for node in nodes:
        match node:
            case (
                ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, ctx=ast.Store())
                | ast.arg(arg=name)
                | ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
            ) if not name.startswith("test_"):
                yield re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def is_forbidden(name):
    return name in FORBIDDEN_NAMES or not FORBIDDEN_WORDS.isdisjoint(TECHNICAL_PHRASES.sub("", name).split("_"))


def list_forbidden_names(nodes):
    return sorted(filter(is_forbidden, set(iter_defined_names(nodes))))


def test_identifiers_avoid_everyday_words(syntax_nodes):
    sample = parse_nodes("class FiresSeen:\n def f(self, held_out, _known): self.out_folder = known_sites = 1")
    assert list_forbidden_names(sample) == ["fires_seen", "known", "out_folder"]
    assert not [(module, name) for module, nodes in syntax_nodes.items() for name in list_forbidden_names(nodes)]


@pytest.mark.slow
def test_identifiers_of_tests_and_benchmarks_avoid_everyday_words():
    paths = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("benchmarks/[!w]*/*.py")]
    assert not [(path, name) for path in paths for name in list_forbidden_names(parse_nodes(path.read_bytes()))]


def test_every_module_has_a_docstring(syntax_nodes):
    assert not [module for module, (root, *_) in syntax_nodes.items() if not ast.get_docstring(root)]
