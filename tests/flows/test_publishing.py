"""`latest/` and `[publish] url`, against a directory and a real S3-compatible server on loopback."""

import json
import os
import shutil
import socket
import uuid
from threading import Thread

import fsspec
import pandas as pd
import pytest
lazy import boto3
lazy from moto.server import DomainDispatcherApplication, create_backend_app
lazy from werkzeug.serving import make_server

from smokecal.configs.errors import InputError
from smokecal.flows import publishing
from smokecal.flows.publishing import deliver_issue
from smokecal.flows.retention import delete_old_products
from smokecal.flows.review import Review
from smokecal.flows.status import read_status
from smokecal.flows.storage.issues import Manifest

NOW = "2024-08-05T06"
NEXT = "2024-08-05T07"
LATEST_DATA_FILES = {"issue.json", "outlook.json", "outlook.schema.json", "outlook.geojson", "alerts.atom"}
PERMANENT_FILES = {"issue.json", "outlook.json", "outlook.csv", "zone_outlook.csv"}


class Bucket:
    """A bucket on moto's server, which can refuse writes or deletions, and call a function at each write."""

    def __init__(self):
        self.name = uuid.uuid4().hex
        self.remaining_writes = float("inf")
        self.allows_deletion = True
        self.on_write = lambda key: None
        self._application = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        method = environ["REQUEST_METHOD"]
        if method == "PUT":
            self.remaining_writes -= 1
        is_deletion = method == "DELETE" or environ["QUERY_STRING"].startswith("delete")
        if (method == "PUT" and self.remaining_writes < 0) or (is_deletion and not self.allows_deletion):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        if method == "PUT":
            self.on_write(environ["PATH_INFO"].removeprefix(f"/{self.name}/smoke/"))
        return self._application(environ, start_response)

    def get_object(self, name):
        return self.client.get_object(Bucket=self.name, Key=f"smoke/{name}")

    def read_files(self):
        keys = [entry["Key"] for entry in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]
        return {name: self.get_object(name)["Body"].read() for name in (key.removeprefix("smoke/") for key in keys)}


@pytest.fixture
def s3_bucket(issued_case, monkeypatch):
    """The bucket at `issued_case`'s `[publish] url`. The client can find no other endpoint or credentials."""
    s3_bucket = Bucket()
    server = make_server("127.0.0.1", 0, s3_bucket, threaded=True)
    Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    s3_bucket.client = boto3.Session().client("s3")
    s3_bucket.client.create_bucket(Bucket=s3_bucket.name)
    add_publish_url(issued_case, f"s3://{s3_bucket.name}/smoke")
    yield s3_bucket
    server.shutdown()
    server.server_close()


def add_publish_url(simulated_case, url):
    simulated_case.replace_in_config("[operations]", f'[publish]\nurl = "{url}"\n\n[operations]')


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def read_public_files(simulated_case, *issue_names):
    prefixes = ("index.html", "latest/", *issue_names)
    files = read_tree(simulated_case.output_directory)
    return {name: content for name, content in files.items() if name.startswith(prefixes)}


def redeliver_issue(simulated_case, issue_time=NOW):
    manifest = Manifest.read(simulated_case.get_issue_directory(issue_time))
    deliver_issue(simulated_case.settings, simulated_case.output_directory, manifest.id)


def publish_copy(simulated_case, issue_time):
    """Publish the products of NOW as the issue of `issue_time`, without running a cycle."""
    directory = shutil.copytree(simulated_case.get_issue_directory(NOW), simulated_case.get_issue_directory(issue_time))
    Manifest.read(directory).model_copy(update={"issue_time": pd.Timestamp(issue_time)}).write(directory)
    redeliver_issue(simulated_case, issue_time)


def delete_products_before(simulated_case, cutoff):
    delete_old_products(simulated_case.settings, simulated_case.output_directory, pd.Timestamp(cutoff))


def list_published_grids(simulated_case):
    return sorted(path.parent.name[-2:] for path in simulated_case.directory.glob("public/*/calibrated.nc"))


def get_problems(simulated_case, time):
    return read_status(simulated_case.settings, simulated_case.output_directory, pd.Timestamp(time)).problems


def test_bucket_receives_exactly_the_public_files_with_headers_and_links_last(issued_case, s3_bucket):
    written_keys = []
    s3_bucket.on_write = written_keys.append
    issued_case.run(NEXT, maps=True)
    files = s3_bucket.read_files()
    assert files == read_public_files(issued_case, "2024080507")
    assert {"latest/outlook.pdf", "latest/outlook.es.pdf", "latest/day_2.png"} <= files.keys()
    assert files["latest/day_1.png"] == files["2024080507/maps/daily_2024-08-05.png"]
    assert json.loads(files["latest/outlook.json"])["dates"][0] == "2024-08-05"
    expected_headers = {
        "index.html": ("text/html; charset=utf-8", "no-cache"),
        "latest/outlook.geojson": ("application/geo+json", "no-cache"),
        "latest/alerts.atom": ("application/atom+xml", "no-cache"),
        "latest/outlook.pdf": ("application/pdf", "no-cache"),
        "2024080507/calibrated.nc": ("application/x-netcdf", "public, max-age=300"),
    }
    objects = {name: s3_bucket.get_object(name) for name in files}
    assert {name: (objects[name]["ContentType"], objects[name]["CacheControl"]) for name in expected_headers} == (
        expected_headers
    )
    assert [name for name in files if "octet-stream" in objects[name]["ContentType"]] == []
    visible_keys = [key for key in written_keys if not key.startswith(".")]
    issue_keys = [key for key in visible_keys if key.startswith("2024080507/")]
    assert visible_keys[: len(issue_keys)] == issue_keys
    assert visible_keys[-1] == "index.html"
    assert issue_keys[-2:] == ["2024080507/index.html", "2024080507/issue.json"]

    issued_case.run(NEXT, maps=False)  # the same hour again, with fewer files
    assert s3_bucket.read_files() == read_public_files(issued_case, "2024080507")


def test_failed_upload_changes_nothing_visible_and_is_reported_and_retried(issued_case, s3_bucket):
    redeliver_issue(issued_case)
    previous_files = s3_bucket.read_files()
    s3_bucket.remaining_writes = 3
    issued_case.run(NEXT)
    assert {name: data for name, data in s3_bucket.read_files().items() if not name.startswith(".")} == previous_files
    assert "Access Denied" in get_problems(issued_case, NEXT)["publish"]
    s3_bucket.remaining_writes = float("inf")
    issued_case.run("2024-08-05T08")
    assert s3_bucket.read_files() == read_public_files(issued_case, "20240805")
    assert get_problems(issued_case, "2024-08-05T08") == {}


def test_draft_is_uploaded_only_after_approval(issued_case, s3_bucket):
    issued_case.append_to_config("review = true")
    draft = issued_case.run(NEXT)
    assert s3_bucket.read_files() == read_public_files(issued_case, "2024080506")
    Review(issued_case.settings, issued_case.output_directory).approve(draft.id)
    assert s3_bucket.read_files() == read_public_files(issued_case, "20240805")
    assert json.loads(s3_bucket.read_files()["latest/outlook.json"])["issue_time"].startswith(NEXT)


def test_bucket_keeps_a_foreign_front_page_and_a_newer_issue(issued_case, s3_bucket):
    s3_bucket.client.put_object(Bucket=s3_bucket.name, Key="smoke/index.html", Body=b"The agency's page")
    redeliver_issue(issued_case)
    files = s3_bucket.read_files()
    assert files["index.html"] == b"The agency's page"
    assert files["smokecal.html"] == (issued_case.output_directory / "index.html").read_bytes()
    newer = json.dumps(json.loads(files["latest/issue.json"]) | {"issue_time": "2024-09-01T00:00:00"}).encode()
    s3_bucket.client.put_object(Bucket=s3_bucket.name, Key="smoke/latest/issue.json", Body=newer)
    redeliver_issue(issued_case)
    assert s3_bucket.read_files()["latest/issue.json"] == newer


def test_unreachable_server_is_reported(issued_case, s3_bucket, monkeypatch):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        redeliver_issue(issued_case)
    assert "Could not connect" in get_problems(issued_case, NOW)["publish"]


@pytest.mark.parametrize("url", ["public", "file://{}/public"])
def test_directory_receives_only_the_files_in_the_manifest(issued_case, url):
    add_publish_url(issued_case, url.format(issued_case.config.parent))
    (issued_case.get_issue_directory(NOW) / "private-notes.txt").write_text("Not a product")
    redeliver_issue(issued_case)
    (issued_case.get_issue_directory(NOW) / "private-notes.txt").unlink()
    assert read_tree(issued_case.config.parent / "public") == read_public_files(issued_case, "2024080506")
    assert set(read_tree(issued_case.output_directory / "latest")) == LATEST_DATA_FILES


def test_generic_file_system_receives_the_public_files(issued_case):
    root = f"/{uuid.uuid4().hex}"
    add_publish_url(issued_case, f"memory:/{root}")
    redeliver_issue(issued_case)
    filesystem = fsspec.filesystem("memory")
    files = {path.removeprefix(f"{root}/"): filesystem.cat_file(path) for path in filesystem.find(root)}
    assert files == read_public_files(issued_case, "2024080506")


def test_cycle_deletes_expired_products_from_a_directory_but_no_other_file(issued_case):
    add_publish_url(issued_case, "public")
    issued_case.append_to_config('keep_products = "1h"')
    redeliver_issue(issued_case)
    public_directory = issued_case.directory / "public"
    user_files = [public_directory / "2024080506" / "notes.nc", public_directory / "2024080505" / "calibrated.nc"]
    (issued_case.output_directory / "2024080505").mkdir()
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    issued_case.run("2024-08-05T08")
    assert set(read_tree(public_directory / "2024080506")) == PERMANENT_FILES | {"notes.nc"}
    assert read_tree(public_directory / "2024080508") == read_tree(issued_case.get_issue_directory("2024-08-05T08"))
    assert [path.read_text() for path in user_files] == ["user data"] * 2


def test_expired_products_are_deleted_from_a_bucket_and_a_failure_is_retried(issued_case, s3_bucket):
    def list_warnings():
        return read_status(issued_case.settings, issued_case.output_directory, pd.Timestamp(NEXT)).warnings

    issued_case.append_to_config('keep_products = "1h"')
    redeliver_issue(issued_case)
    publish_copy(issued_case, NEXT)
    s3_bucket.client.put_object(Bucket=s3_bucket.name, Key="smoke/2024080506/notes.nc", Body=b"user data")
    s3_bucket.allows_deletion = False
    delete_products_before(issued_case, NEXT)
    assert any("not deleted from [publish] url" in warning for warning in list_warnings())
    s3_bucket.allows_deletion = True
    delete_products_before(issued_case, NEXT)
    assert not any("not deleted" in warning for warning in list_warnings())
    assert set(read_tree(issued_case.get_issue_directory(NOW))) == PERMANENT_FILES
    assert s3_bucket.read_files() == read_public_files(issued_case, "20240805") | {"2024080506/notes.nc": b"user data"}


def test_pruning_clears_a_backlog_in_batches_and_includes_a_replayed_hour(issued_case, monkeypatch):
    monkeypatch.setattr(publishing, "MAX_PRUNED_ISSUES", 2)
    add_publish_url(issued_case, "public")
    for hour in ("02", "03", "04"):
        publish_copy(issued_case, f"2024-08-05T{hour}")
    delete_products_before(issued_case, NOW)
    assert list_published_grids(issued_case) == ["04", "06"]
    delete_products_before(issued_case, NOW)
    assert list_published_grids(issued_case) == ["06"]
    publish_copy(issued_case, "2024-08-05T01")
    assert list_published_grids(issued_case) == ["01", "06"]
    delete_products_before(issued_case, NOW)
    assert list_published_grids(issued_case) == ["06"]


def test_issue_that_a_front_page_shows_never_expires(issued_case):
    add_publish_url(issued_case, "public")
    redeliver_issue(issued_case)
    delete_products_before(issued_case, "2024-09-01")
    assert (issued_case.get_issue_directory(NOW) / "calibrated.nc").exists()
    (issued_case.directory / "public" / "2024080507").write_text("This file makes the next upload fail.")
    publish_copy(issued_case, NEXT)
    delete_products_before(issued_case, "2024-09-01")
    assert not (issued_case.get_issue_directory(NOW) / "calibrated.nc").exists()
    assert list_published_grids(issued_case) == ["06"]
    (issued_case.directory / "public" / "2024080507").unlink()
    redeliver_issue(issued_case, NEXT)
    delete_products_before(issued_case, "2024-09-01")
    assert list_published_grids(issued_case) == ["07"]


def test_destination_that_contains_the_store_is_refused(issued_case):
    add_publish_url(issued_case, ".")
    redeliver_issue(issued_case)
    assert "contains the output directory" in get_problems(issued_case, NOW)["publish"]


def test_users_latest_link_is_preserved(issued_case):
    (issued_case.output_directory / "latest").rename(issued_case.output_directory / "moved")
    (issued_case.output_directory / "latest").symlink_to("2024080506")
    add_publish_url(issued_case, "public")
    redeliver_issue(issued_case)
    assert (issued_case.output_directory / "latest").is_symlink()
    assert set(read_tree(issued_case.config.parent / "public" / "latest")) == LATEST_DATA_FILES


@pytest.mark.parametrize("url", ["https://example.org/smoke", "s4://bucket", ""])
def test_unwritable_url_is_an_input_error(simulated_case, url):
    add_publish_url(simulated_case, url)
    with pytest.raises(InputError, match=r"\[publish\]"):
        _ = simulated_case.settings
