"""The refit schedule, and the fallback from a failed or unconverged fit."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokecal.calibrate import SpatialAdditive
from smokecal.configs.model import ModelSettings
from smokecal.flows import cycle
from smokecal.flows.fitting import FitStore, get_fit_time
from smokecal.flows.inputs import Inputs
from smokecal.ingest.common.files import StateFile

NOW = "2024-08-05T06"
TOMORROW = "2024-08-06T06"


def get_serving_fit(case, issue_time):
    """Run the steps of a cycle up to the fit."""
    inputs = Inputs(case.settings, case.output_directory)
    return cycle.fit_model(inputs, cycle.ingest_inputs(inputs, pd.Timestamp(issue_time)))


@pytest.fixture
def failing_fit(monkeypatch):
    fit = SpatialAdditive.fit

    def fit_or_fail(self, history):
        if len(history.sites):
            raise np.linalg.LinAlgError("not positive definite")
        return fit(self, history)

    monkeypatch.setattr(SpatialAdditive, "fit", fit_or_fail)


@pytest.fixture
def unconverged_fit(monkeypatch, shared_issued_case):
    """Mark every fit as unconverged, except the one that is already stored."""
    (path,) = (shared_issued_case.output_directory / "fits").iterdir()
    stored_fit = SpatialAdditive.from_arrays(StateFile.read(path).get_arrays()).fit_
    reading_count = stored_fit.summary()["readings"]
    monkeypatch.setattr(type(stored_fit), "converged", property(lambda fit: fit.summary()["readings"] == reading_count))


@given(hour=st.integers(0, 10**6), interval_hours=st.integers(1, 200))
def test_fit_time_is_periodic_and_not_after_the_issue(base_case, hour, interval_hours):
    settings = base_case.settings.model_copy(update={"model": ModelSettings(refit_every=f"{interval_hours}h")})
    issue_time = pd.Timestamp(0) + pd.Timedelta(hours=hour)
    assert get_fit_time(issue_time, settings) == issue_time - pd.Timedelta(hours=hour % interval_hours)


@pytest.mark.slow
def test_last_converged_fit_serves_when_a_refit_fails(issued_case, failing_fit, monkeypatch):
    manifest = issued_case.run(TOMORROW)
    assert (manifest.mode, manifest.fit_time) == ("normal", pd.Timestamp("2024-08-05"))
    assert "not positive definite" in manifest.warnings[0]
    public_warnings = issued_case.load_grid(TOMORROW).attrs["warnings"]
    assert "2024-08-05 00Z is used" in public_warnings
    assert "positive definite" not in public_warnings
    monkeypatch.undo()
    assert get_serving_fit(issued_case, TOMORROW).time == pd.Timestamp("2024-08-06")


@pytest.mark.slow
def test_programming_error_in_a_fit_propagates(issued_case, monkeypatch):
    monkeypatch.setattr(SpatialAdditive, "fit", lambda self, history: history.no_such_thing)
    with pytest.raises(AttributeError, match="no_such_thing"):
        issued_case.run(TOMORROW)
    assert not issued_case.get_issue_directory(TOMORROW).exists()


@pytest.mark.slow
def test_later_fit_is_not_a_fallback_for_an_earlier_issue(issued_case, failing_fit):
    assert get_serving_fit(issued_case, "2024-08-04T06").is_prior


@pytest.mark.slow
def test_unconverged_fit_falls_back_to_the_last_converged_one(issued_case, unconverged_fit):
    fit = get_serving_fit(issued_case, TOMORROW)
    assert fit.time == pd.Timestamp("2024-08-05")
    assert "not converged" in str(fit.warnings[0])


@pytest.mark.slow
def test_unconverged_fit_is_published_with_a_warning(simulated_case, unconverged_fit):
    assert "not converged" in simulated_case.run(TOMORROW).warnings[0]
    assert "not converged" in str(simulated_case.load_grid(TOMORROW).attrs)


@pytest.mark.parametrize(
    ("change", "is_refit_expected"),
    [
        ('[model]\nwindow = "3d"', True),
        ('[[exclude]]\nsite = "sim0001"', True),
        ("minute = 10", False),
    ],
)
@pytest.mark.slow
def test_only_settings_that_affect_the_fit_cause_a_refit(issued_case, change, is_refit_expected):
    issued_case.append_to_config(change)
    issued_case.configure_output('note = "Stay indoors"')
    assert get_serving_fit(issued_case, NOW).refitted == is_refit_expected


@pytest.mark.slow
def test_corrected_old_readings_cause_a_refit(issued_case):
    get_serving_fit(issued_case, TOMORROW)
    issued_case.change_readings(lambda table: table.update(table.loc[:"2024-08-01T12"] * 1.5))
    assert get_serving_fit(issued_case, TOMORROW).refitted


@pytest.mark.slow
def test_each_arriving_pending_run_causes_a_refit(issued_case, tmp_path):
    store = FitStore(Inputs(issued_case.settings, issued_case.output_directory))
    now = pd.Timestamp(NOW)
    moved_path = issued_case.get_forecast_path(3).rename(tmp_path / "moved.nc")
    assert [store.get_serving_fit(now, has_pending_runs=True).refitted for _ in range(2)] == [True, False]
    moved_path.rename(issued_case.get_forecast_path(3))
    assert store.get_serving_fit(now, has_pending_runs=True).refitted
