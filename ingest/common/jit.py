"""A typed decorator for numba kernels."""

from collections.abc import Callable
from typing import Any, cast

import numba


def cached_jit[Function: Callable](**options: Any) -> Callable[[Function], Function]:
    """Return `numba.njit(cache=True, **options)`, typed so that a kernel keeps its signature.

    numba caches beside the source, or else under the home directory. If neither is writable, set NUMBA_CACHE_DIR.
    """
    return cast(Callable[[Function], Function], numba.njit(cache=True, **options))
