"""Locating the configured Prefect server, and running an embedded one when there is none.

Importing Prefect takes seconds, so this module imports it only when a server may be configured.
"""

import logging
import os
import runpy
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
lazy from urllib.request import getproxies_environment

lazy import httpx
lazy import prefect.context
lazy import psutil
lazy from prefect import get_client
lazy from prefect.settings import Settings as PrefectSettings

from smokecal.ingest.common.files import contains_bytes

LOOPBACK = "127.0.0.1"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
# Files in Prefect's home directory that describe the embedded server.
PASSWORD_FILE_NAME = "smokecal-password"
ADDRESS_FILE_NAME = "smokecal-address"
START_TIMEOUT_SECONDS = 300
STOP_TIMEOUT_SECONDS = 10
REQUEST_TIMEOUT_SECONDS = 15

logger = logging.getLogger(__name__)


def get_prefect_home() -> Path:
    """Return Prefect's home directory."""
    # Unlike Path.expanduser, this does not raise for a user without a home directory.
    return Path(os.path.expanduser(os.environ.get("PREFECT_HOME") or "~/.prefect"))  # noqa: PTH111


def get_api_url() -> str:
    """Return the API URL from the environment or the active Prefect profile, or an empty string."""
    if "PREFECT_API_URL" in os.environ:
        return os.environ["PREFECT_API_URL"]
    profiles_path = os.environ.get("PREFECT_PROFILES_PATH") or get_prefect_home() / "profiles.toml"
    if not contains_bytes(Path(os.path.expanduser(profiles_path)), b"PREFECT_API_URL"):  # noqa: PTH111
        return ""
    _set_default_variables(NO_TELEMETRY)
    return PrefectSettings().api.url or ""


def configure_client(**variables: str) -> None:
    """Apply the environment to Prefect's client, with `variables` as defaults, no telemetry, and no loopback proxy."""
    _set_default_variables(NO_TELEMETRY | variables)
    _bypass_proxies_for_loopback()
    home = get_prefect_home()
    with suppress(OSError):
        if (home / ADDRESS_FILE_NAME).read_text() == get_api_url().rstrip("/"):
            _set_default_variables({"PREFECT_API_AUTH_STRING": (home / PASSWORD_FILE_NAME).read_text().strip()})
    # Prefect reads its settings once, on import, which `get_api_url` may already have caused.
    prefect.context.GLOBAL_SETTINGS_CONTEXT = prefect.context.root_settings_context()


def connect_to_server() -> bool:
    """Configure the client, and return whether a configured server responds. A forecast never depends on one."""
    if not get_api_url():
        return False
    # The command prints its own progress and errors, and Prefect's log goes to the server.
    configure_client(PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL")
    if error := get_server_error():
        logger.warning("Warning: the configured Prefect server %s, so this run is not reported to it.", error)
    return not error


def get_server_error() -> str | None:
    """Return why the server is unusable, as a predicate such as "does not answer"; None if it is usable."""
    try:
        with get_client(sync_client=True, httpx_settings={"timeout": REQUEST_TIMEOUT_SECONDS}) as client:
            client.hello()  # unlike the health check, this requires the password
    except httpx.HTTPError as error:
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (401, 403):
            return "refuses the PREFECT_API_AUTH_STRING or PREFECT_API_KEY in use"
        return "does not answer"
    except ValueError, httpx.InvalidURL:
        return "cannot be reached with this address and these proxy variables (a SOCKS proxy must be socks5://)"
    return None


def open_listener(port: int) -> socket.socket:
    """Return a socket that listens on loopback: at `port` if it is free, otherwise at any free port."""
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError:
        return socket.create_server((LOOPBACK, 0))


@dataclass(frozen=True)
class EmbeddedServer:
    """A password-protected Prefect server on loopback, which ends when this process does."""

    dashboard_url: str
    password_path: Path
    log_path: Path
    process: subprocess.Popen


@contextmanager
def require_server(port: int) -> Iterator[None]:
    """Connect to the configured server for the block, or else to an embedded one at `port` or any free port.

    Prefect configures its logging on import, so it must first be imported inside the block. Raises OSError if the
    server is unusable at the start, or is the cause of an exception from the block.
    """
    _install_signal_handlers()
    with ExitStack() as stack:
        if not get_api_url():
            logger.info("No Prefect server is configured, so one is starting on this machine")
            server = stack.enter_context(_run_embedded_server(port))
            stack.enter_context(_exit_if_server_stops(server))
            logger.info(
                "Its dashboard is at %s. Sign in with the line in %s", server.dashboard_url, server.password_path
            )
        configure_client(PREFECT_LOGGING_EXTRA_LOGGERS="smokecal", PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW="ignore")
        if error := get_server_error():
            raise OSError(f"The Prefect server {error}")
        try:
            yield
        except Exception:
            if error := get_server_error():
                raise OSError(f"The Prefect server {error} any more") from None
            raise


@contextmanager
def _run_embedded_server(port: int) -> Iterator[EmbeddedServer]:
    """Start a server at `port` or any free port, and set its URL and password in this process's environment."""
    home = get_prefect_home()
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # Prefect does not create parent directories
        password = _load_or_create_password(home / PASSWORD_FILE_NAME)
    except OSError as error:
        raise OSError(
            f"Prefect cannot keep its database in {home}: set PREFECT_HOME to a writable directory"
        ) from error
    with open_listener(port) as listener:
        port = listener.getsockname()[1]
    dashboard_url = f"http://{LOOPBACK}:{port}"
    api_url = f"{dashboard_url}/api"
    log_path = home / f"smokecal-server-{port}.log"
    os.environ.update(PREFECT_API_URL=api_url, PREFECT_API_AUTH_STRING=password)
    defaults = {
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"{dashboard_url},http://localhost:{port}",
        "PREFECT_UI_STATIC_DIRECTORY": str(home / "ui"),  # by default inside the installation, which may be read-only
    }
    overrides = NO_TELEMETRY | {"PREFECT_SERVER_API_AUTH_STRING": password, "PREFECT_CLI_PROMPT": "false"}
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, "server", "start", "--host", LOOPBACK, "--port", str(port)],
            env=defaults | os.environ | overrides,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,  # so that Ctrl-C leaves it running until the schedule is paused
        )
    server = EmbeddedServer(dashboard_url, home / PASSWORD_FILE_NAME, log_path, process)
    address_path = home / ADDRESS_FILE_NAME
    with process:  # on exit, closes the pipe and waits
        try:
            _wait_until_healthy(server)
            address_path.write_text(api_url)
            yield server
        finally:
            with suppress(OSError):
                if address_path.read_text() == api_url:
                    address_path.unlink()


def _install_signal_handlers() -> None:
    """Exit on SIGTERM until Prefect installs its own handler, and treat SIGHUP likewise unless under nohup."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))


@contextmanager
def _exit_if_server_stops(server: EmbeddedServer) -> Iterator[None]:
    """Kill this process and its runs, with one message, if the server exits during the block."""
    finished = threading.Event()

    def poll_server() -> None:
        while not finished.wait(1):
            if server.process.poll() is not None:
                logger.error("Error: The Prefect server stopped; see %s. Start serve again.", server.log_path)
                for child in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
                os._exit(1)  # Prefect's runner cannot shut down cleanly without its server

    threading.Thread(target=poll_server, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _set_default_variables(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def _bypass_proxies_for_loopback() -> None:
    """Add loopback to `no_proxy`, so that Prefect's client never sends a local server's password to a proxy."""
    if not (proxies := getproxies_environment()):
        return
    hosts = [host.strip().removeprefix("[").partition("]")[0] for host in proxies.get("no", "").split(",")]
    # httpx raises InvalidURL on a bracketed address or an IPv6 network.
    hosts = [host for host in hosts if host and not ("::" in host and "/" in host)]
    no_proxy = "*" if "*" in hosts else ",".join(dict.fromkeys([*hosts, LOOPBACK, "localhost", "::1"]))
    os.environ.update(no_proxy=no_proxy, NO_PROXY=no_proxy)


def _load_or_create_password(path: Path) -> str:
    """Return the password from Prefect's variable, else from `path`, else a new one; store it with mode 0600."""
    password = os.environ.get("PREFECT_SERVER_API_AUTH_STRING", "")
    with open(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.seek(0)
        password = password or file.read().strip() or f"smokecal:{secrets.token_urlsafe(24)}"
        file.truncate(0)
        file.write(f"{password}\n")
    return password


def _wait_until_healthy(server: EmbeddedServer) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with httpx.Client(trust_env=False) as client:
        while server.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                client.get(f"{server.dashboard_url}/api/health").raise_for_status()
                return
            time.sleep(0.5)
    raise OSError(f"The Prefect server did not start at {server.dashboard_url}; see {server.log_path}")


def _exit_with_parent() -> None:
    """Terminate this process group when standard input closes, which happens however the parent ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGTERM)
    time.sleep(STOP_TIMEOUT_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    runpy.run_module("prefect", run_name="__main__")
