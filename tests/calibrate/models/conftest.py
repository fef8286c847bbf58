import dask
import pytest


@pytest.fixture(scope="module")
def single_thread():
    """Run the chains in turn. On tables this small, threads only contend for the GIL."""
    with dask.config.set(num_workers=1):
        yield
