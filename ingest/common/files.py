"""File I/O that all layers share.

- Atomic writes, content hashes and file signatures.
- State files, which have a version and checksums.
- The index of an output directory, which prevents a job from overwriting the user's files.
- Transparent decompression of gzip, bzip2, xz and single-file ZIP archives, with a limit on the decompressed size.
"""

import bz2
import gzip
import hashlib
import io
import json
import logging
import lzma
import mmap
import os
import struct
import threading
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

lazy import numpy as np

from smokecal.configs.errors import InputError

# netCDF-C is not thread-safe: hold this lock from opening a NetCDF file until it is closed.
NETCDF_LOCK = threading.RLock()
PARTIAL_PREFIX = ".partial-"
FILENAME_TIME_FORMAT = "%Y%m%d%H"
OUTPUT_INDEX_NAME = ".smokecal-files.json"
# Version 0.1 wrote no index. Its outputs are recognized by (file name, bytes in that file) -> files written with it.
_UNINDEXED_OUTPUTS = {
    ("season.nc", b"smokecal_version"): {"exposure.csv"},
    ("predictions.parquet", b"smokecal_predictions"): {"scores.csv", "report.html"},
    ("posterior.nc", b"format_version"): {
        "summary.txt",
        "summary.csv",
        "predictions.csv",
        "curves.csv",
        "jumps.csv",
        "plot.png",
    },
}

_RECORD_NAME = "about.json"
# What zipfile, json and NumPy raise for corrupt bytes.
_DECODING_ERRORS = (zipfile.BadZipFile, ValueError, LookupError, EOFError, RuntimeError, struct.error, zlib.error)

GIB = 2**30
MAX_UNPACKED_BYTES = 8 * GIB  # a national year of AQS data is about a third of this
DECOMPRESSION_ERRORS = (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_ZIP_MAGIC = b"PK\x03\x04"
_OPENERS_BY_MAGIC: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_MARKUP_PREFIXES = (b"<!doctype", b"<html", b"<?xml", b"<head")
_SIZE_CHECK_AFTER_BYTES = 2**23
_MAX_UNCHECKED_RATIO = 60  # tables of readings compress less than this

logger = logging.getLogger(__name__)


@contextmanager
def write_atomically(path: Path, *, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which is flushed to disk and renamed to `path` if the block succeeds.

    Without `flush`, a power failure can leave `path` corrupt: use that only for a file that is checked and rebuilt.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}-{path.name}")
    try:
        yield temporary_path
        if flush:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_hash(*parts: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `parts`: the bytes of an array, the `str()` of anything else."""
    text = "\0".join(map(_to_hash_input, parts))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _to_hash_input(part: Any) -> str:
    is_array = hasattr(part, "tobytes") and part.ndim > 0  # duck typing avoids importing NumPy
    return hashlib.sha256(part.tobytes()).hexdigest() if is_array else str(part)


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_signature(path: Path) -> str:
    """Return the size and modification time of a file as one string, or "absent"."""
    try:
        status = path.stat()
    except OSError:
        return "absent"
    return f"{status.st_size}-{status.st_mtime_ns}"


def contains_bytes(path: Path, marker: bytes) -> bool:
    """Return whether `path` is a readable file that contains `marker`."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(marker) >= 0
    except OSError, ValueError:  # an empty file cannot be mapped
        return False


class CorruptFileError(Exception):
    """A state file cannot be decoded, or fails its checksums."""


@dataclass(frozen=True)
class StateFile:
    """The verified content of a state file.

    Attributes
    ----------
    version
        The format version that was passed to `save_state`.
    record
        The JSON record.
    members
        By name, an array for each `.npy` member and bytes for any other.
    """

    version: int
    record: dict[str, Any]
    members: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a whole file. Raises CorruptFileError, or OSError if it cannot be opened."""
        # Decoded from memory, so that a corrupt offset cannot surface as an OSError.
        content = io.BytesIO(path.read_bytes())
        try:
            with zipfile.ZipFile(content) as container:
                if name := container.testzip():
                    raise zipfile.BadZipFile(f"{name} fails its checksum")
            with np.lib.npyio.NpzFile(content) as archive:
                members: dict[str, Any] = dict(archive)
            record = json.loads(members.pop(_RECORD_NAME))
            if missing := set(record.pop("arrays", ())) - set(members):
                raise zipfile.BadZipFile(f"{min(missing)} is missing")
            return cls(record.pop("version"), record, members)
        except (*_DECODING_ERRORS, OSError) as error:
            raise CorruptFileError(f"{path} is damaged ({error})") from error

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that were given to `save_state`."""
        return {name: member for name, member in self.members.items() if isinstance(member, np.ndarray)}


def save_state(
    path: Path, version: int, record: Mapping[str, Any] | None = None, arrays: Mapping[str, Any] | None = None
) -> None:
    """Write a state file: a NumPy `.npz` archive with one more member, which contains `version` and `record` as JSON.

    `record` is any JSON object without the keys "version" and "arrays". Nothing is pickled.
    """
    arrays = arrays or {}
    with write_atomically(path) as temporary_path, temporary_path.open("wb+") as file:
        np.savez(file, allow_pickle=False, **arrays)
        with zipfile.ZipFile(file, "a") as archive:
            metadata = {**(record or {}), "version": version, "arrays": list(arrays)}
            archive.writestr(zipfile.ZipInfo(_RECORD_NAME), json.dumps(metadata))


def load_state(path: Path, version: int) -> StateFile | None:
    """Return a rebuildable state file, or None if it is missing, corrupt or of another version."""
    try:
        state = StateFile.read(path)
    except FileNotFoundError:
        return None
    except CorruptFileError as error:
        logger.warning("Warning: %s and is being rebuilt.", error)
        return None
    return state if state.version == version else None


class ForeignFileError(InputError):
    """A job would overwrite a file that smokecal did not write."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return f"{self.args[0]} was not written by smokecal, and would be replaced. Move it, or give another --out."


@contextmanager
def reserve_output_files(directory: Path, names: Iterable[str]) -> Iterator[None]:
    """Allow the block to write, replace or delete the files `names` in `directory`.

    Raises ForeignFileError if one of them exists and smokecal did not write it, so enter the block before slow work.
    """
    reserved = set(names)
    indexed = _list_indexed_files(directory)
    directory_existed = directory.exists()
    if foreign := sorted(name for name in reserved - indexed if os.path.lexists(directory / name)):
        raise ForeignFileError(directory / foreign[0])
    _write_output_index(directory, indexed | reserved)  # before the block, in case the process is killed
    try:
        yield
    finally:
        with suppress(OSError):
            unwritten = {name for name in reserved if not (directory / name).exists()}
            _write_output_index(directory, _list_indexed_files(directory) - unwritten)
            if not directory_existed:
                directory.rmdir()  # fails unless it is empty


def _list_indexed_files(directory: Path) -> set[str]:
    """Return the names of the files in `directory` that smokecal has written."""
    names: set[str] = set()
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        names = set(json.loads((directory / OUTPUT_INDEX_NAME).read_bytes())["files"])
    for (name, marker), companions in _UNINDEXED_OUTPUTS.items():
        if name not in names and contains_bytes(directory / name, marker):
            names |= {name, *(companion for companion in companions if (directory / companion).exists())}
    return names


def _write_output_index(directory: Path, names: set[str]) -> None:
    if not names:
        (directory / OUTPUT_INDEX_NAME).unlink(missing_ok=True)
        return
    with write_atomically(directory / OUTPUT_INDEX_NAME) as path:
        path.write_text(json.dumps({"format": 1, "files": sorted(names)}), encoding="utf-8")


@contextmanager
def open_bytes(path: Path, limit: int = MAX_UNPACKED_BYTES) -> Iterator[io.BufferedReader]:
    """Yield the unpacked content as a stream. Reading raises InputError if it is corrupt or exceeds `limit` bytes."""
    with ExitStack() as stack:
        with _convert_errors(path):
            stream = _LimitedStream(path, limit, stack)
        try:
            yield io.BufferedReader(stream, 2**16)
        except Exception:
            if stream.error:  # a parser may wrap the stream's error in another exception
                raise stream.error from None
            raise


def read_head(path: Path, size: int = 2**16) -> bytes:
    """Return the first `size` bytes of the unpacked content. Raises InputError for an empty file or a web page."""
    with open_bytes(path) as stream:
        head = stream.read(size)
    if not head.strip():
        raise InputError(f"{path}: the file is empty. Download or save it again.")
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith(_MARKUP_PREFIXES):
        raise InputError(f"{path}: this is a web page (an error page?), not data. Check the address; download again.")
    return head


def is_compressed(path: Path) -> bool:
    """Return whether the file starts with the signature of a supported compression format."""
    with _convert_errors(path), path.open("rb") as file:
        return file.read(8).startswith((_ZIP_MAGIC, *_OPENERS_BY_MAGIC))


class _LimitedStream(io.RawIOBase):
    """The unpacked content of a file. `error` is the InputError that reading has raised, if any."""

    def __init__(self, path: Path, limit: int, stack: ExitStack) -> None:
        self.error: InputError | None = None
        self._path = path
        self._limit = limit
        self._byte_count = 0
        self._is_size_checked = False
        self._file, self._content = _open_content(path, stack)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            with _convert_errors(self._path):
                chunk = self._content.read(len(buffer))
                self._byte_count += len(chunk)
                self._check_size()
        except InputError as error:
            self.error = error
            raise
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def _check_size(self) -> None:
        """Raise InputError if the content exceeds the limit.

        For a plain or highly compressed file, a second stream seeks to the limit, before the caller runs out of memory.
        """
        is_too_large = self._byte_count > self._limit
        is_cheap_to_check = self._content is self._file or self._byte_count >= _MAX_UNCHECKED_RATIO * self._file.tell()
        if self._byte_count >= _SIZE_CHECK_AFTER_BYTES and is_cheap_to_check and not self._is_size_checked:
            self._is_size_checked = True
            with ExitStack() as stack:
                _, content = _open_content(self._path, stack)
                content.seek(self._limit)
                is_too_large = bool(content.read(1))
        if is_too_large:
            raise InputError(
                f"{self._path}: it contains more than {self._limit / GIB:.3g} GiB, which is the limit. "
                "Split it into parts."
            )


def _open_content(path: Path, stack: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    """Return the file and a stream of its unpacked content. `stack` closes both."""
    file = stack.enter_context(path.open("rb"))
    head = file.peek(8)
    if head.startswith(_ZIP_MAGIC):
        archive = stack.enter_context(zipfile.ZipFile(file))
        return file, stack.enter_context(archive.open(_get_single_member(archive, path)))
    for magic, opener in _OPENERS_BY_MAGIC.items():
        if head.startswith(magic):
            return file, stack.enter_context(opener(file))
    return file, file


def _get_single_member(archive: zipfile.ZipFile, path: Path) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise InputError(f'{path}: this is a spreadsheet workbook. Save the sheet as "CSV UTF-8".')
    if len(names) != 1:
        raise InputError(f"{path}: the zip contains {len(names)} files, not one. Unpack it and name the file you mean.")
    return names[0]


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    """Raise errors of opening and unpacking as InputError."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except DECOMPRESSION_ERRORS as error:
        raise InputError(f"{path}: the file is cut off or damaged ({error}). Download or copy it again.") from None
