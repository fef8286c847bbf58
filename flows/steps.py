"""Running the steps of a job, as direct calls or as Prefect tasks, and reporting its progress."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

logger = logging.getLogger(__name__)


class StepRunner(Protocol):
    """Calls one step of a job. The Prefect implementation runs it as a task named after the function."""

    def __call__[**Arguments, Result](
        self, function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result: ...


def call_directly[**Arguments, Result](
    function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Return `function(*args, **kwargs)`. This is the `StepRunner` of a job without Prefect."""
    return function(*args, **kwargs)


@dataclass
class Progress:
    """The progress of a long job, in arbitrary units of cost.

    Attributes
    ----------
    total
        The cost of the whole job.
    completed
        The cost of the finished items, including the skipped ones.
    skipped
        The cost of the items that an earlier run finished. They do not count towards the rate.
    last_item
        A description of the last finished item.
    start_seconds
        `time.monotonic()` at the start.
    """

    total: float
    completed: float = 0
    skipped: float = 0
    last_item: str = ""
    start_seconds: float = field(default_factory=time.monotonic)

    def advance(self, description: str, cost: float, *, skipped: bool = False) -> None:
        """Record one finished item."""
        self.completed += cost
        self.skipped += cost if skipped else 0
        self.last_item = f"{description}, already done" if skipped else description

    @property
    def fraction(self) -> float:
        """The completed fraction, in [0, 1]."""
        return min(self.completed / self.total, 1)

    def estimate_remaining_time(self) -> timedelta | None:
        """Return the time left at the rate so far, or None before any work has been done."""
        computed = self.completed - self.skipped
        if computed <= 0:
            return None
        elapsed_seconds = time.monotonic() - self.start_seconds
        return timedelta(seconds=round(elapsed_seconds * max(self.total - self.completed, 0) / computed))

    def format_summary(self) -> str:
        """Return one line with the percentage, the time left and the last item."""
        remaining = self.estimate_remaining_time()
        return f"{self.fraction:4.0%}  ETA {'unknown' if remaining is None else remaining}  {self.last_item}"

    def log(self) -> None:
        """Log `format_summary()`."""
        logger.info("%s", self.format_summary())
