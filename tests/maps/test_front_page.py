import pytest

from smokecal.maps.front_page import write_front_page

RELEASED_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Smoke forecast</title>
"""
REDIRECT = f"""{RELEASED_HEAD}<meta http-equiv="refresh" content="0; url=2015082200/index.html">
<a href="2015082200/index.html">Open the newest smoke forecast</a>
"""
LISTING = f"""{RELEASED_HEAD}<p>The newest smoke forecast, 2015082200 UTC, has data files only:</p>
<p><a href="2015082200/calibrated.nc">calibrated.nc</a></p>
"""


@pytest.fixture
def output_directory(tmp_path):
    for name in ("2015082300", "2015082301"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "sites.csv").touch()
    return tmp_path


@pytest.mark.parametrize("existing_page", [REDIRECT, LISTING])
def test_unsigned_pages_of_the_first_release_are_replaced(output_directory, existing_page):
    (output_directory / "index.html").write_text(existing_page)
    for name in ("2015082300", "2015082301"):
        assert write_front_page(output_directory, name) == output_directory / "index.html"
        assert f'href="{name}/sites.csv"' in (output_directory / "index.html").read_text()


@pytest.mark.parametrize(
    "user_content", [b"<h1>Our agency</h1>", b"", b"\xff\xfe<\x00", f"{REDIRECT}<p>Call us</p>".encode()]
)
def test_user_page_is_not_overwritten(output_directory, user_content, caplog):
    (output_directory / "index.html").write_bytes(user_content)
    assert "2015082300" in write_front_page(output_directory, "2015082300").read_text()
    assert "smokecal.html shows" in caplog.text
    (output_directory / "smokecal.html").write_bytes(user_content)
    assert write_front_page(output_directory, "2015082301") is None
    assert [path.read_bytes() for path in output_directory.glob("*.html")] == [user_content, user_content]
