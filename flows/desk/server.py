"""The desk's web server.

It listens on loopback, and every path starts with a secret that is generated at each start. That excludes other users
of the machine and other sites; a cookie would not, because browsers send cookies to every port.

Every page and action is under `/<secret>/issues/<issue id>/`, so Back, a link or a new tab always shows the same issue,
and approval applies to that issue only.
"""

import json
import secrets
import subprocess
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Awaitable, Callable
from pathlib import Path
from urllib.parse import parse_qsl

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from smokecal.configs.errors import InputError
from smokecal.configs.loading import load_settings
from smokecal.flows.desk import views
from smokecal.flows.review import Review
from smokecal.flows.server import LOOPBACK, open_listener
from smokecal.flows.storage.decisions import Decisions
from smokecal.flows.storage.issues import StoredIssue
from smokecal.maps.page.rendering import read_page_data

ALLOWED_HOSTS = ("127.0.0.1", "localhost")
MAX_FORM_BYTES = 2_000_000
RESPONSE_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "same-origin", "X-Frame-Options": "DENY"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; "
    "img-src data:; form-action 'none'"
}


class DeskServer:
    """The desk for the configuration file `config_path` and its `output_directory`."""

    def __init__(self, config_path: Path, output_directory: Path) -> None:
        self.config_path = config_path
        self.output_directory = output_directory
        self.secret = secrets.token_urlsafe(24)
        self._view_model: views.DeskViewModel | None = None
        self._render_lock = threading.Lock()
        self._remake_lock = threading.Lock()

    def serve(self, port: int, on_ready: Callable[[str], None], *, open_browser: bool) -> None:
        """Serve on `port`, or on any free port if it is in use, until interrupted. `on_ready` receives the URL."""
        with open_listener(port) as listener, tempfile.TemporaryDirectory(prefix="smokecal-desk-") as private_directory:
            url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/{self.secret}/"
            on_ready(url)
            if open_browser:
                # The URL is passed in a private file, because any user can read a browser's command line.
                redirect = Path(private_directory, "desk.html")
                redirect.write_text(f'<meta http-equiv="refresh" content="0; url={url}"><a href="{url}">Smoke desk</a>')
                threading.Thread(target=webbrowser.open, args=(redirect.as_uri(),), daemon=True).start()
            config = uvicorn.Config(
                self.create_app(), log_level="warning", proxy_headers=False, ws="none", lifespan="off"
            )
            uvicorn.Server(config).run([listener])

    def create_app(self) -> Starlette:
        """Return the ASGI application."""
        issue_routes = [
            Route("/", self._get_desk_page),
            Route("/area", self._get_area),
            Route("/revision", self._get_revision),
            Route("/map.json", self._get_map_data),
            Route("/files/{name:path}", self._get_issue_file),
            Route("/{name}.html", self._redirect_to_newest_preview),  # the preview's "Newest forecast" link
            Route("/{action}", self._post_action, methods=["POST"]),
        ]
        routes = [
            Route("/", self._redirect_to_newest),
            Mount("/issues/{issue_id}", routes=issue_routes),
            Mount("/scripts/page", StaticFiles(packages=[("smokecal.maps.page", "scripts")])),
            Mount("/scripts/desk", StaticFiles(packages=[("smokecal.flows.desk", "scripts")])),
        ]
        return Starlette(
            routes=[Mount(f"/{self.secret}", routes=routes)],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._authorize_request)],
            exception_handlers={InputError: self._render_error, OSError: self._render_error},
        )

    async def _authorize_request(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        host = request.headers.get("host", "")
        first_segment = request.scope["path"].lstrip("/").partition("/")[0]
        if not (
            secrets.compare_digest(first_segment.encode(errors="replace"), self.secret.encode())
            and host.rsplit(":", 1)[0] in ALLOWED_HOSTS
            and request.headers.get("origin", f"http://{host}") == f"http://{host}"
        ):
            return PlainTextResponse("Open the address that `smokecal desk` printed. It is new at each start.", 403)
        response = await call_next(request)
        response.headers.update(RESPONSE_HEADERS)
        return response

    def _render_error(self, request: Request, error: Exception) -> Response:
        return HTMLResponse(views.render_error(str(error), f"/{self.secret}/"), 409, PAGE_HEADERS)

    def _create_review(self) -> Review:
        return Review(load_settings(self.config_path), self.output_directory)

    def _format_issue_path(self, issue: StoredIssue) -> str:
        return f"/{self.secret}/issues/{issue.id}/"

    def _get_requested_issue(self, request: Request) -> StoredIssue:
        issue_id = request.path_params["issue_id"]
        if issue := self._create_review().get_issue(issue_id):
            return issue
        raise InputError(f"The issue {issue_id} was made again or replaced by a later one, and cannot be approved.")

    def _get_view_model(self, request: Request) -> views.DeskViewModel:
        """Return the view model of the requested issue, reusing the last one while its inputs are unchanged."""
        issue = self._get_requested_issue(request)
        self._view_model = views.DeskViewModel.load(self._create_review(), issue, self._view_model)
        return self._view_model

    def _compute_revision(self, request: Request) -> str:
        """Return a text that changes when an issue arrives or any decision is stored."""
        review = self._create_review()
        is_available = review.get_issue(request.path_params["issue_id"]) is not None
        newest = review.get_newest_issue()
        return f"{newest.id} {newest.is_draft} {is_available} {len(Decisions.read(self.output_directory).records)}"

    def _redirect_to_newest(self, request: Request) -> Response:
        return RedirectResponse(self._format_issue_path(self._create_review().get_newest_issue()), 303)

    def _redirect_to_newest_preview(self, request: Request) -> Response:
        newest = self._create_review().get_newest_issue()
        page = "files/index.html" if newest.manifest.maps else ""
        return RedirectResponse(self._format_issue_path(newest) + page, 303)

    def _get_desk_page(self, request: Request) -> Response:
        revision = self._compute_revision(request)
        with self._render_lock:
            return HTMLResponse(views.render_desk(self._get_view_model(request), revision), headers=PAGE_HEADERS)

    def _get_area(self, request: Request) -> Response:
        kind, _, area_id = request.query_params.get("key", "").partition(":")
        with self._render_lock:
            return HTMLResponse(views.render_area(self._get_view_model(request), kind, area_id), headers=PAGE_HEADERS)

    def _get_revision(self, request: Request) -> Response:
        return PlainTextResponse(self._compute_revision(request))

    def _get_map_data(self, request: Request) -> Response:
        page_data = read_page_data(self._get_requested_issue(request).directory)
        return Response(page_data or "null", media_type="application/json")

    def _get_issue_file(self, request: Request) -> Response:
        issue = self._get_requested_issue(request)
        name = request.path_params["name"]
        if name not in issue.manifest.files or not (issue.directory / name).is_file():
            return PlainTextResponse(f"The issue {issue.id} has no such file.", 404)
        return FileResponse(issue.directory / name)

    async def _post_action(self, request: Request) -> Response:
        if int(request.headers.get("content-length", MAX_FORM_BYTES)) >= MAX_FORM_BYTES:
            return JSONResponse({"message": f"The form is larger than the limit of {MAX_FORM_BYTES:,} bytes."}, 413)
        form = ImmutableMultiDict(parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True))
        action = request.path_params["action"]
        try:
            if action == "remake":
                return JSONResponse({"address": self._format_issue_path(await run_in_threadpool(self._remake_issue))})
            message = await run_in_threadpool(self._apply_action, action, request.path_params["issue_id"], form)
        except (InputError, OSError) as error:
            return JSONResponse({"message": str(error)}, 409)
        except KeyError, ValueError, TypeError:
            return JSONResponse({"message": "The form is incomplete or invalid. Reload the desk and try again."}, 400)
        return JSONResponse({"message": message})

    def _apply_action(self, action: str, issue_id: str, form: ImmutableMultiDict[str, str]) -> str:
        """Apply the `Review` action that a form requests, and return its confirmation."""
        review = self._create_review()
        match action:
            case "categories":
                cells = [tuple(map(str, json.loads(cell))) for cell in form.getlist("cell")]
                aqi = int(form["aqi"]) if form.get("aqi") else None
                return review.set_categories(
                    [(kind, name, day) for kind, name, day in cells], form["category"], form.get("reason", ""), aqi
                )
            case "note":
                return review.set_note(form["text"], form["last_day"])
            case "exclude":
                return review.exclude_monitor(form["site"], int(form["hours"]), form["reason"])
            case "trust":
                return review.trust_monitor(form["site"], int(form["hours"]), form["reason"])
            case "restore":
                return review.restore_monitor(form["site"], int(form["hours"]) if form["hours"] else None)
            case "undo":
                return review.undo(form["action_id"])
            case "approve":
                return review.approve(issue_id)
        raise KeyError(action)

    def _remake_issue(self) -> StoredIssue:
        """Make the newest issue again unless it already has every decision, and return the result.

        The run is a subprocess, so that its memory is released afterwards.
        """
        with self._remake_lock:
            review = self._create_review()
            manifest = review.get_newest_issue().manifest
            if manifest.decisions < Decisions.read(self.output_directory).count:
                command = [sys.executable, "-P", "-m", "smokecal.flows", "run", str(self.config_path)]
                command += ["--issue-time", f"{manifest.issue_time:%Y-%m-%dT%H}", "--out", str(self.output_directory)]
                command += [] if manifest.maps else ["--no-maps"]
                process = subprocess.run(command, capture_output=True, text=True)
                if process.returncode:
                    last_line = process.stderr.strip().rpartition("\n")[2]
                    raise OSError(f"The issue could not be made again. {last_line}")
            return review.get_newest_issue()
