"""HTTP downloads of a file or a byte range: conditional, retried, and limited in time and size."""

import logging
import ssl
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from pathlib import Path

import httpx
import truststore
from socksio import SOCKSError
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, stop_before_delay, wait_exponential

from smokecal.ingest.common.files import GIB, is_compressed

READ_TIMEOUT_SECONDS = 20.0
TOTAL_TIMEOUT_SECONDS = 600.0  # for one file, retries included
MAX_ATTEMPTS = 3
BACKOFF_SECONDS = 1.0
MAX_DOWNLOAD_BYTES = 4 * GIB
_NOT_FOUND_STATUSES = (403, 404, 410)  # S3 returns 403 for a file that does not exist
_CONDITIONAL_HEADERS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_LOOPBACK_PATTERNS = ("all://localhost", "all://127.0.0.1", "all://[::1]")
_MAX_LINE_BYTES = 2**20
_TRUNCATED_MESSAGE = "the download was cut off"

type ByteRange = tuple[int, int | None]  # the start and the exclusive stop, which is None for the end of the file

logging.getLogger("httpx").setLevel(logging.WARNING)  # at INFO it logs every URL, tokens included


class DownloadError(Exception):
    """A failed download. The message never contains the URL, and `status_code` is 0 without an HTTP status."""

    def __init__(self, message: str, status_code: int = 0) -> None:
        super().__init__(message)
        self.status_code = status_code


class NotFoundError(DownloadError):
    """The server has no such file."""


class TransientError(DownloadError):
    """A failure that a retry may overcome."""


@dataclass(frozen=True)
class DownloadResult:
    """The metadata of a successful request."""

    is_modified: bool
    conditional_headers: dict[str, str]  # for requesting the file only if it has changed again
    modified_at: datetime | None = None  # Last-Modified, as naive UTC
    is_trimmed: bool = False  # an unterminated last line was removed


def create_client() -> httpx.Client:
    """Return a client that trusts the operating system's certificates and obeys the proxy environment variables.

    Requests to this machine bypass any proxy. Raises DownloadError if a proxy variable is malformed.
    """
    try:
        return httpx.Client(
            # Bytes are stored as sent, so that all decompression happens under one size limit.
            headers={"User-Agent": "smokecal", "Accept-Encoding": "identity"},
            timeout=READ_TIMEOUT_SECONDS,
            follow_redirects=True,
            verify=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            mounts=dict.fromkeys(_LOOPBACK_PATTERNS),
        )
    except ValueError, httpx.InvalidURL:
        raise DownloadError(
            "the proxy cannot be used: http_proxy, https_proxy and all_proxy must start with http://, https:// or "
            "socks5://, and no_proxy must list host names or addresses without brackets"
        ) from None


def download_file(
    client: httpx.Client,
    url: str,
    target: Path,
    conditional_headers: dict[str, str] | None = None,
    byte_range: ByteRange | None = None,
    max_attempts: int = MAX_ATTEMPTS,
) -> DownloadResult:
    """Write the file at `url`, or `byte_range` of it, to `target`, retrying transient failures.

    Nothing is written if `conditional_headers`, from an earlier result, show that the file is unchanged.
    Raises NotFoundError if the server has no such file, and DownloadError for any other failure.
    """
    retrying = Retrying(
        retry=retry_if_exception_type(TransientError),
        stop=stop_after_attempt(max_attempts) | stop_before_delay(TOTAL_TIMEOUT_SECONDS),
        wait=wait_exponential(BACKOFF_SECONDS, exp_base=3),
        reraise=True,
    )
    deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
    return retrying(_request_file, client, url, target, conditional_headers or {}, byte_range, deadline)


def _request_file(
    client: httpx.Client,
    url: str,
    target: Path,
    conditional_headers: dict[str, str],
    byte_range: ByteRange | None,
    deadline: float,
) -> DownloadResult:
    start, stop = byte_range or (0, None)
    range_header = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if byte_range else {}
    try:
        with client.stream("GET", url, headers=conditional_headers | range_header) as response:
            headers = response.headers
            if response.status_code == 304 and conditional_headers:
                return DownloadResult(is_modified=False, conditional_headers=conditional_headers)
            is_requested_range = byte_range and headers.get("Content-Range", "").startswith(f"bytes {start}-")
            if response.status_code != 200 and not is_requested_range:
                raise _build_status_error(response.status_code)
            _write_body(response, target, start, stop, deadline)
    except (httpx.HTTPError, httpx.InvalidURL, SOCKSError, UnicodeError) as error:
        raise _translate_error(error) from None
    modified_at = _parse_last_modified(headers)
    if "Content-Length" not in headers and "Transfer-Encoding" not in headers:
        # A complete and a truncated response look the same, so the next request must be unconditional.
        is_trimmed = _trim_unterminated_line(target)
        return DownloadResult(is_modified=True, conditional_headers={}, modified_at=modified_at, is_trimmed=is_trimmed)
    next_headers = {request: headers[name] for name, request in _CONDITIONAL_HEADERS.items() if name in headers}
    return DownloadResult(is_modified=True, conditional_headers=next_headers, modified_at=modified_at)


def _build_status_error(status_code: int) -> DownloadError:
    message = f"the server answered HTTP {status_code}"
    if status_code in _NOT_FOUND_STATUSES:
        return NotFoundError(message, status_code)
    if status_code >= 500 or status_code in (408, 429):
        return TransientError(message, status_code)
    return DownloadError(message, status_code)


def _translate_error(error: Exception) -> DownloadError:
    """Return an httpx or SOCKS error as a DownloadError, which is transient if a retry may succeed."""
    match error:
        case httpx.TimeoutException():
            return TransientError(f"the server sent nothing for {READ_TIMEOUT_SECONDS:g} s")
        case httpx.ProxyError() | SOCKSError():
            return DownloadError(f"the proxy cannot be used ({error}). Check https_proxy and all_proxy")
        case httpx.ConnectError() if "certificate" in str(error).lower():
            return DownloadError(
                f"the server's certificate is not trusted ({error}). If your network inspects TLS, add its root "
                "certificate to the operating system's trust store"
            )
        case httpx.ConnectError():
            return TransientError(f"the server cannot be reached ({error})")
        case httpx.NetworkError() | httpx.RemoteProtocolError():
            return TransientError(_TRUNCATED_MESSAGE)
    return DownloadError(f"the request could not be made ({type(error).__name__})")


def _write_body(response: httpx.Response, target: Path, start: int, stop: int | None, deadline: float) -> None:
    """Write bytes `start` to `stop` of the file, whether the server sent that range or the whole file."""
    declared_length = int(response.headers.get("Content-Length", 0))
    position = start if response.status_code == 206 else 0
    with target.open("wb") as file:
        for chunk in response.iter_raw():
            if max(declared_length, position + len(chunk)) > MAX_DOWNLOAD_BYTES:
                raise DownloadError(f"the file is larger than {MAX_DOWNLOAD_BYTES / GIB:.3g} GiB")
            if time.monotonic() > deadline:
                raise DownloadError(f"the download took longer than {TOTAL_TIMEOUT_SECONDS:g} s")
            file.write(chunk[max(start - position, 0) : None if stop is None else stop - position])
            position += len(chunk)
            if stop is not None and position > stop:
                break
    if position < (stop or 0):
        raise TransientError(_TRUNCATED_MESSAGE)


def _parse_last_modified(headers: httpx.Headers) -> datetime | None:
    try:
        modified_at = parsedate_to_datetime(headers.get("Last-Modified", ""))
    except ValueError:
        return None
    return modified_at.astimezone(UTC).replace(tzinfo=None) if modified_at.tzinfo else modified_at


def _trim_unterminated_line(path: Path) -> bool:
    """Remove a text table's unterminated last line, and return whether there was one.

    A table truncated inside a number still parses. JSON, compressed and binary files fail to, so they are left intact.
    """
    with path.open("rb+") as file:
        head = file.read(512)
        if b"\0" in head or head.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"{", b"[", b"<")) or is_compressed(path):
            return False
        tail_offset = file.seek(max(path.stat().st_size - _MAX_LINE_BYTES, 0))
        tail = file.read()
        terminated_length = max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1
        file.truncate(tail_offset + terminated_length)
    return terminated_length < len(tail)
