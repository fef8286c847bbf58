"""The user-facing error and warning types."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# Degraded modes of an issue, from most to least severe.
type DegradedMode = Literal["no monitors", "monitors only", "late forecast", "partial forecast"]

logger = logging.getLogger(__name__)


class InputError(ValueError):
    """An input is invalid. The message names the file, the cause and the remedy."""


@dataclass(frozen=True)
class ProductWarning:
    """A problem that did not stop a job. `str()` gives the full text for the operator.

    Attributes
    ----------
    message
        A description of the problem. This is the only field that a public product may show.
    advice
        The remedy and any private detail, for the log and `smokecal status`.
    mode
        The degraded mode that the problem puts an issue in, if any.
    """

    message: str
    advice: str = ""
    mode: DegradedMode | None = None

    def __str__(self) -> str:
        return f"{self.message} {self.advice}".strip()


def log_warnings(warnings: Iterable[ProductWarning]) -> None:
    """Log each distinct warning once, in order."""
    for warning in dict.fromkeys(warnings):
        logger.warning("Warning: %s", warning)
