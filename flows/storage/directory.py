"""The output directory: where it is, and the lock that admits one writer at a time.

The operating system releases the lock of a process that dies. A process that hangs stops renewing its lease, and
another may then acquire the lock. The first process renews its lease before it publishes, and so fails at that point.
"""

import itertools
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

lazy import filelock

from smokecal.configs.errors import InputError
from smokecal.configs.settings import Settings

POLL_INTERVAL_SECONDS = 1.0

logger = logging.getLogger(__name__)


def get_configured_directory(settings: Settings) -> Path:
    """Return `[output] dir` as an absolute path. It is relative to the configuration file."""
    return (settings.directory / Path(settings.output.dir).expanduser()).resolve()


def resolve_output_directory(settings: Settings, override: Path | None) -> Path:
    """Return the absolute output directory: `override`, relative to the working directory, or else `[output] dir`."""
    directory = override.resolve() if override else get_configured_directory(settings)
    for path in (directory, *directory.parents):
        if path.is_file():
            raise InputError(f"{path} is a file, so it cannot contain the output. Change --out or [output] dir.")
    return directory


class LockTimeoutError(OSError):
    """The lock on the output directory could not be acquired in time, or was lost to another process."""


@dataclass(frozen=True)
class Lease:
    """Proof of holding the lock: a file that contains `token`, and whose modification time is the last renewal."""

    path: Path
    token: str

    def is_held(self) -> bool:
        """Return whether this process still holds the lock."""
        return self.path.exists() and self.path.read_bytes() == self.token.encode()

    def renew(self) -> None:
        """Record progress. Raises LockTimeoutError if another process has acquired the lock."""
        if not self.is_held():
            raise LockTimeoutError(
                f"Lost the lock on {self.path.parent.parent}: the lease was not renewed within [operations] timeout, "
                "and another process acquired it"
            )
        self.path.touch()


@contextmanager
def lock_output_directory(directory: Path, timeout: timedelta, wait: timedelta | None = None) -> Iterator[Lease]:
    """Hold the lock on `directory` for the duration of the block.

    Parameters
    ----------
    directory
        The output directory.
    timeout
        The age at which the current holder's lease expires.
    wait
        How long to wait before raising LockTimeoutError. The default is `timeout`.
    """
    state_directory = directory / "state"
    state_directory.mkdir(parents=True, exist_ok=True)
    lease = Lease(state_directory / "run.lease", uuid.uuid4().hex)
    wait_seconds = (wait or timeout).total_seconds()
    lock = _acquire_lock(state_directory / "run.lock", lease.path, timeout.total_seconds(), wait_seconds)
    try:
        lease.path.write_bytes(lease.token.encode())
        yield lease
    finally:
        if lease.is_held():
            lease.path.unlink()
        lock.release()


def _acquire_lock(
    lock_path: Path, lease_path: Path, timeout_seconds: float, wait_seconds: float
) -> filelock.BaseFileLock:
    directory = lock_path.parent.parent
    lock = filelock.FileLock(lock_path)
    started_at = time.time()
    for attempt in itertools.count():
        with suppress(filelock.Timeout):
            lock.acquire(timeout=POLL_INTERVAL_SECONDS)
            break
        if attempt == 0:
            logger.info("Waiting for another run in %s", directory)
        renewed_at = started_at
        with suppress(FileNotFoundError):
            renewed_at = lease_path.stat().st_mtime
        if time.time() - renewed_at > timeout_seconds:
            logger.warning("Warning: taking over from a run that has made no progress for %.0f s.", timeout_seconds)
            lease_path.write_bytes(b"")
            lock_path.unlink(missing_ok=True)
        elif time.time() - started_at > wait_seconds + 2 * POLL_INTERVAL_SECONDS:
            raise LockTimeoutError(f"Another run, perhaps a backfill, is still working in {directory}")
    return lock
