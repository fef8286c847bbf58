"""The Prefect flows and schedule, against the real server that `smokecal serve` starts on loopback."""

import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import pandas as pd
import psutil
import pytest

from smokecal.configs.timestamps import get_current_time
from smokecal.flows import server
from smokecal.flows.demo.simulation import TINY, simulate
from smokecal.flows.storage.issues import list_issue_directories
from tests.flows.receivers import run_webhook

pytestmark = pytest.mark.slow

SMOKECAL = [sys.executable, "-m", "smokecal.flows"]
UNUSED_SERVER_SERVICES = (
    "CANCELLATION_CLEANUP",
    "FOREMAN",
    "LATE_RUNS",
    "PAUSE_EXPIRATIONS",
    "REPOSSESSOR",
    "TRIGGERS",
)


def wait_until(probe, timeout_seconds=400):
    deadline = time.monotonic() + timeout_seconds
    while not (result := probe()):
        assert time.monotonic() < deadline
        time.sleep(1)
    return result


@dataclass
class ServeProcess:
    config: Path
    url: str
    process: subprocess.Popen
    environment: dict

    @property
    def password_file(self):
        return Path(self.environment["PREFECT_HOME"], server.PASSWORD_FILE_NAME)

    def request(self, method, route, body=None):
        auth = tuple(self.password_file.read_text().strip().split(":"))

        def send_request():
            response = httpx.request(method, self.url + route, json=body or {}, auth=auth, timeout=60, trust_env=False)
            return response.status_code != 503 and response  # 503: the database is busy

        return wait_until(send_request, 60).raise_for_status()

    def post(self, route, body=None):
        return self.request("POST", route, body).json()

    def run_python(self, *arguments):
        environment = self.environment | {"PREFECT_API_URL": self.url}
        return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)

    def wait_for_run(self, predicate):
        """Return the first finished flow run that satisfies `predicate`."""
        finished = {"flow_runs": {"state": {"type": {"any_": ["COMPLETED", "FAILED", "CRASHED"]}}}}
        return wait_until(lambda: next(filter(predicate, self.post("/flow_runs/filter", finished)), None))

    def list_artifacts(self, run):
        return self.post("/artifacts/filter", {"artifacts": {"flow_run_id": {"any_": [run["id"]]}}})


@pytest.fixture(scope="module")
def live_config(tmp_path_factory, shared_issued_case):
    """A season around the current time. `shared_issued_case` compiles the kernels, which `serve` then loads."""
    scenario = replace(TINY, start=get_current_time().floor("D") - pd.Timedelta(days=2), days=4)
    config = simulate(tmp_path_factory.mktemp("served"), scenario)
    config.write_text(f"{config.read_text()}minute = {(get_current_time().minute + 30) % 60}\n")
    return config


@pytest.fixture(scope="module")
def running_service(live_config):
    with run_service(live_config, "every hour") as running:
        yield running


@contextmanager
def run_service(config, ready_text):
    """Run `serve` until it logs `ready_text`, behind a proxy that refuses connections and an IPv6 `no_proxy`."""
    directory = config.parent
    proxy = socket.socket()
    proxy.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{proxy.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    environment |= server.NO_TELEMETRY | {"PREFECT_HOME": str(directory / "missing parent" / "prefect")}
    environment |= {"PREFECT_RUNNER_POLL_FREQUENCY": "2", "PREFECT_SERVER_UI_ENABLED": "false"}
    environment |= {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in UNUSED_SERVER_SERVICES}
    environment |= {"http_proxy": f"http://{address}", "all_proxy": f"socks5://{address}", "no_proxy": "[::1]"}
    log = directory / "serve.log"
    with log.open("w") as output:
        command = [*SMOKECAL, "serve", config, "--port", "0", "--no-maps"]
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        wait_until(lambda: ready_text in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        url = "".join(re.findall(r"http://127.0.0.1:\d+", log.read_text())[:1])
        yield ServeProcess(config, f"{url}/api", process, environment)
    finally:
        proxy.close()
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def test_serve_makes_the_due_issue_at_startup(running_service):
    run = running_service.wait_for_run(lambda run: not run["auto_scheduled"])
    assert run["state_name"] == "Completed"
    assert len(list_issue_directories(running_service.config.parent / "output")) == 1
    (artifact,) = running_service.list_artifacts(run)
    assert all(text in artifact["data"] for text in ("mode: normal", "## Inputs", "## Warnings", "## Recent skill"))
    assert "Fitting to" in (running_service.config.parent / "serve.log").read_text()


def test_embedded_server_requires_a_password_and_denies_cross_origin_requests(running_service):
    route = f"{running_service.url}/deployments/filter"
    log = (running_service.config.parent / "serve.log").read_text()
    assert httpx.post(route, json={}, trust_env=False).status_code == 401
    headers = {"Origin": "https://elsewhere.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in httpx.options(route, headers=headers, trust_env=False).headers
    assert running_service.password_file.stat().st_mode & 0o077 == 0
    assert str(running_service.password_file) in log
    assert running_service.password_file.read_text().strip() not in log


def test_schedule_triggers_a_run_that_deletes_old_flow_runs(running_service):
    (deployment,) = running_service.post("/deployments/filter")
    (schedule,) = deployment["schedules"]
    minute = int(re.search(r"minute = (\d+)", running_service.config.read_text())[1])
    assert schedule["schedule"]["cron"] == f"{minute} * * * *"
    assert schedule["active"]

    # Rather than wait for that minute, replace the schedule by one that is due in a few seconds.
    due_time = get_current_time() + pd.Timedelta(seconds=10)
    config = running_service.config
    config.write_text(config.read_text().replace(f"minute = {minute}", f"minute = {due_time.minute}"))
    new_schedule = {"schedule": {"interval": 3600, "anchor_date": f"{due_time:%Y-%m-%dT%H:%M:%S}Z"}}
    route = f"/deployments/{deployment['id']}"
    running_service.request("PATCH", f"{route}/schedules/{schedule['id']}", new_schedule)
    running_service.request("POST", f"{route}/schedule")
    deployment_run = running_service.post(f"{route}/create_flow_run", {"state": {"type": "COMPLETED"}})
    unrelated_run = running_service.post(
        "/flow_runs/", {"flow_id": deployment_run["flow_id"], "state": {"type": "COMPLETED"}}
    )
    with (
        closing(sqlite3.connect(running_service.password_file.with_name("prefect.db"), timeout=60)) as database,
        database,
    ):
        statement = "UPDATE flow_run SET end_time = '2020-01-01 00:00:00.000000' WHERE id IN (?, ?)"
        database.execute(statement, (deployment_run["id"], unrelated_run["id"]))
    run = running_service.wait_for_run(lambda run: run["auto_scheduled"])
    assert run["state_name"] == "Completed"
    assert list_issue_directories(running_service.config.parent / "output")[-1].name == f"{due_time:%Y%m%d%H}"
    remaining_ids = {run["id"] for run in running_service.post("/flow_runs/filter")}
    assert deployment_run["id"] not in remaining_ids
    assert unrelated_run["id"] in remaining_ids


def test_overdue_run_is_skipped(running_service):
    (deployment,) = running_service.post("/deployments/filter")
    late = {"type": "SCHEDULED", "state_details": {"scheduled_time": f"{get_current_time() - pd.Timedelta(hours=5)}Z"}}
    created = running_service.post(f"/deployments/{deployment['id']}/create_flow_run", {"state": late})
    assert running_service.wait_for_run(lambda run: run["id"] == created["id"])["state_name"] == "Skipped"


def test_step_timeout_terminates_the_run(running_service, issued_case):
    issued_case.append_to_config('timeout = "0.001s"')
    (deployment,) = running_service.post("/deployments/filter")
    parameters = {"config": str(issued_case.config), "out": str(issued_case.output_directory), "maps": False}
    created = running_service.post(f"/deployments/{deployment['id']}/create_flow_run", {"parameters": parameters})
    assert running_service.wait_for_run(lambda run: run["id"] == created["id"])["state_type"] == "CRASHED"
    assert wait_until((issued_case.output_directory / "state" / "notified-1.txt").exists)
    assert issued_case.run("2024-08-05T07").mode == "normal"


def test_commands_report_to_a_configured_server_and_notify_of_changes(running_service, issued_case):
    issued_case.append_to_config(
        'notify = "slack-webhook/desk"\n[[alerts]]\nnames = ["Chelan County"]\ncategory = "Hazardous"'
    )
    issued_case.get_forecast_path(5).rename(issued_case.config.parent / "late.nc")
    with run_webhook() as webhook:
        webhook.failure_count = 1
        script = f"""
import pathlib, sys
from smokecal.flows import server
server.connect_to_server()
from prefect.blocks.notifications import SlackWebhook
from smokecal.flows.cli import main
SlackWebhook(url="{webhook.url}").save("desk")
def run_command(command, *options):
    sys.argv = ["smokecal", command, {str(issued_case.config)!r}, *options]
    try:
        main()
    except SystemExit as stop:
        print("status", stop.code)
run_command("run", "--no-maps", "--issue-time", "2024-08-05T07")
run_command("run", "--no-maps", "--issue-time", "2024-08-05T08")
run_command("run", "--no-maps", "--issue-time", "2024-08-05T08")
pathlib.Path({str(issued_case.config.parent / "late.nc")!r}).rename({str(issued_case.get_forecast_path(5))!r})
run_command("edit", "--name", "Chelan County", "--date", "tomorrow", "--category", "Hazardous", "--reason", "Fire")
run_command("run", "--no-maps", "--issue-time", "2024-08-05T09")
run_command("backfill", "--no-maps", "--start", "2024-08-05T09", "--end", "2024-08-05T09")
run_command("run", "--no-maps", "--issue-time", "2024-08-05T09:30")
run_command("status", "--notify")

import prefect
from smokecal.flows import orchestration
orchestration.RETRY_DELAYS_SECONDS[:] = [0, 0]
attempts = []
def ingest_inputs():
    attempts.append("ingest")
    if len(attempts) == 1:
        raise ConnectionResetError
def fit_model():
    attempts.append("fit")
    raise OSError
@prefect.flow
def run_steps():
    orchestration.TaskRunner("now")(ingest_inputs)
    orchestration.TaskRunner("now")(fit_model)
run_steps(return_state=True)
print(f"ingest attempts: {{attempts.count('ingest')}}, fit attempts: {{attempts.count('fit')}}")
"""
        result = running_service.run_python("-c", script)
    assert re.findall(r"status (\d)", result.stdout) == list("00000021"), result.stderr
    assert "Traceback" not in result.stderr
    stale = "smokecal stale: fit, forecast, monitors, product"
    assert webhook.failure_count == 0
    assert [subject for subject, _ in webhook.messages] == [
        "smokecal stale: forecast",  # refused once, then retried
        "Air quality advisory for fine particles (PM2.5): Chelan County, WA",
        "Aviso de calidad del aire por partículas finas (PM2.5): Chelan County, WA",
        "smokecal recovered",
        "smokecal failed: run",
        stale,
    ]
    backfill = running_service.wait_for_run(lambda run: "every" in run["parameters"])
    assert [artifact["data"] for artifact in running_service.list_artifacts(backfill)] == [100]
    run = running_service.wait_for_run(lambda run: "T08" in run["parameters"].get("issue_time", ""))
    tasks = wait_until(lambda: running_service.post("/task_runs/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}}))
    assert "ingest_inputs 2024-08-05 08Z" in {task["name"] for task in tasks}
    assert "ingest attempts: 2, fit attempts: 1" in result.stdout


def test_sighup_stops_serve_and_its_server_and_run_continues_without_them(running_service, issued_case):
    children = psutil.Process(running_service.process.pid).children(recursive=True)
    running_service.process.send_signal(signal.SIGHUP)
    running_service.process.wait(120)
    assert not psutil.wait_procs(children, timeout=30)[1]
    result = running_service.run_python(
        *SMOKECAL[1:], "run", issued_case.config, "--issue-time", "2024-08-05T07", "--no-maps"
    )
    assert result.returncode == 0
    assert "does not answer" in result.stderr


def test_server_exit_is_reported_in_one_message(live_config):
    with run_service(live_config, "every hour") as running_service:
        (embedded_server,) = [
            child for child in psutil.Process(running_service.process.pid).children() if "start" in child.cmdline()
        ]
        time.sleep(2)  # for the runner to start
        embedded_server.kill()
        assert running_service.process.wait(120) == 1
    log = (live_config.parent / "serve.log").read_text()
    # A run in progress is a separate process, which may log a traceback.
    assert log.count("Error: The Prefect server stopped") == 1 and "serve_hourly" not in log, log


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_starting_server_exits_with_serve(live_config, signal_number):
    with run_service(live_config, "is starting") as running_service:
        children = wait_until(psutil.Process(running_service.process.pid).children)
        running_service.process.send_signal(signal_number)
        assert wait_until(lambda: not any(map(is_alive, children)), 30)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
