"""State files, and the protection of a user's files in an output directory."""

import numpy as np
import pytest

from smokecal.configs.errors import InputError
from smokecal.ingest.common.files import OUTPUT_INDEX_NAME, load_state, reserve_output_files, save_state

ARRAYS = {"grid": np.arange(6.0).reshape(2, 3).T, "ids": np.array(["a", "Cañon"]), "one": np.array(True)}


def test_state_round_trips_and_numpy_reads_it(tmp_path):
    save_state(tmp_path / "a.zip", 3, {"note": [1, "x"]}, ARRAYS)
    state = load_state(tmp_path / "a.zip", 3)
    assert state.record == {"note": [1, "x"]}
    np.testing.assert_equal(state.get_arrays(), ARRAYS)
    with np.load(tmp_path / "a.zip") as archive:
        np.testing.assert_equal(archive["grid"], ARRAYS["grid"])
    assert load_state(tmp_path / "a.zip", 4) is None
    assert load_state(tmp_path / "b.zip", 3) is None


@pytest.mark.slow
def test_corruption_is_never_read_as_other_values(tmp_path):
    path = tmp_path / "a.zip"
    save_state(path, 1, {"n": 5}, ARRAYS)
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    for index in range(len(content)):
        flipped = content[:index] + bytes([content[index] ^ 1 << rng.integers(8)]) + content[index + 1 :]
        path.write_bytes(flipped)
        if state := load_state(path, 1):
            np.testing.assert_equal((state.record, state.get_arrays()), ({"n": 5}, ARRAYS))
    for size in range(0, len(content), 37):
        path.write_bytes(content[:size])
        assert load_state(path, 1) is None


NAMES = ["scores.csv", "predictions.parquet", "report.html"]


def write_outputs(directory, names=NAMES):
    with reserve_output_files(directory, NAMES):
        for name in names:
            (directory / name).write_text("output")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", ["user data", ""])
def test_foreign_file_is_rejected_and_nothing_is_written(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name} was not written by smokecal"):
        write_outputs(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, text)]


def test_only_written_files_stay_reserved(tmp_path):
    write_outputs(tmp_path, NAMES[:2])
    write_outputs(tmp_path, NAMES[:2])
    (tmp_path / "report.html").write_text("user data")
    with pytest.raises(InputError, match=r"report\.html"):
        write_outputs(tmp_path)


def test_failure_removes_the_new_directory(tmp_path):
    with pytest.raises(ZeroDivisionError), reserve_output_files(tmp_path / "new", NAMES):
        1 / 0  # noqa: B018
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("index_text", [None, "{"])
def test_unindexed_outputs_are_recognized_by_their_marker(tmp_path, index_text):
    (tmp_path / "predictions.parquet").write_bytes(b"PAR1 smokecal_predictions PAR1")
    (tmp_path / "scores.csv").write_text("old")
    if index_text:
        (tmp_path / OUTPUT_INDEX_NAME).write_text(index_text)
    write_outputs(tmp_path)
    write_outputs(tmp_path)
    assert (tmp_path / "scores.csv").read_text() == "output"
