import gc
import os
import shutil
from collections import Counter
from pathlib import Path
from types import LazyImportType

import pytest
from filelock import FileLock
from hypothesis import settings
lazy from numba.core.compiler_lock import global_compiler_lock
lazy from numba.core.dispatcher import Dispatcher
lazy from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
FIXTURE_MARKERS = {"chromium": "browser", "shared_issued_case": "slow"}  # the latter runs a first cycle
FIRST_MODULES = ("test_prefect.py",)  # it mostly waits, so it overlaps with the other workers
# The first two lines stop each window from rendering an address bar. The third repeats those of Playwright's defaults
# that the tests need, because the option replaces them.
DISABLED_CHROMIUM_FEATURES = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,"
    "InitialWebUI,WebUIReloadButton,PreloadTopChromeWebUI,"
    "PaintHolding,RenderDocument,HttpsUpgrades,MediaRouter,OptimizationHints,Translate"
)

# The pytest workers already use every core.
for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(variable, "1")
gc.set_threshold(100_000)  # as the command line does

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes more than about 0.5 s; skipped by `make test-fast`")
    config.addinivalue_line("markers", "browser: drives a real browser; skipped by `make test-fast`")


def hide_lazy_imports(namespace):
    """Omit a module's unresolved lazy imports from `dir`, or pytest's search for fixtures would import them all."""
    namespace["__dir__"] = lambda: [name for name, value in namespace.items() if type(value) is not LazyImportType]


hide_lazy_imports(globals())


class LazyImportModule(pytest.Module):
    def collect(self):
        hide_lazy_imports(vars(self.obj))
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return LazyImportModule.from_parent(parent, path=module_path)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Apply the markers that fixtures imply, and order the modules so that no long one is left for the end."""
    slow_counts = Counter()
    for item in items:
        for fixture in FIXTURE_MARKERS.keys() & item.fixturenames:
            item.add_marker(FIXTURE_MARKERS[fixture])
        slow_counts[item.path] += any(map(item.get_closest_marker, ("slow", "browser")))
    items.sort(key=lambda item: (item.path.name not in FIRST_MODULES, -slow_counts[item.path], item.path))


@pytest.fixture(scope="session", autouse=True)
def compile_kernels_once(tmp_path_factory):
    """Make a pytest worker wait while another compiles the same numba kernel, and then load it from the cache."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return
    lock_directory = tmp_path_factory.getbasetemp().parent  # shared by the workers
    compile_kernel = Dispatcher.compile

    def compile_under_lock(dispatcher, signature):
        name = f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__qualname__}"
        if not name.startswith("smokecal."):
            return compile_kernel(dispatcher, signature)
        # numba's lock is acquired first and callers precede callees, so neither threads nor processes can deadlock.
        with global_compiler_lock, FileLock(lock_directory / f"{name}.lock", is_singleton=True):
            return compile_kernel(dispatcher, signature)

    Dispatcher.compile = compile_under_lock


class PartialDataDirectory(type(Path())):
    """A directory with only the downloadable reference data. Joining a missing path to it skips the test."""

    def __truediv__(self, name):
        path = super().__truediv__(name)
        if not path.exists():
            pytest.skip(f"{name} is neither in ../shared nor downloaded by `python -m benchmarks.reference_data`")
        return path


@pytest.fixture(scope="session")
def shared_directory():
    """The directory whose `data` holds third-party data: `../shared` if it exists, else `benchmarks/work`."""
    directory = ROOT.parent / "shared"
    return directory if (directory / "data").is_dir() else PartialDataDirectory(ROOT, "benchmarks", "work")


@pytest.fixture(scope="module")
def chromium():
    """The system's Chromium, driven by Playwright. Its synchronous API holds an event loop, hence the module scope."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", f"--disable-features={DISABLED_CHROMIUM_FEATURES}"]
        yield playwright.chromium.launch(executable_path=executable, args=arguments)
