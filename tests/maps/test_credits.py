from dataclasses import replace
from datetime import datetime

import pytest

from smokecal.maps.captions import format_data_credits
from smokecal.maps.issue import Provenance


@pytest.mark.parametrize("layout", ["airnow-obs", "airnow-api", "airfire"])
def test_detected_layout_is_credited_unless_the_feed_is_simulated(layout):
    provenance = Provenance("normal", datetime(2024, 8, 1), None, details={"monitor_formats": f"csv, {layout}"})
    assert "AirNow" in format_data_credits(provenance)
    assert format_data_credits(replace(provenance, simulated=True)) == ""
