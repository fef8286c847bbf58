"""The page's array encoding and phrases, without a browser."""

import base64
import re
import zlib
from importlib.resources import files

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from smokecal.configs.settings import OutputSettings
from smokecal.maps.localization import LANGUAGES
from smokecal.maps.page.payload import encode_arrays
from smokecal.maps.scales import build_aqi_scale

BREAKPOINTS = (9.1, 35.5, 55.5, 125.5, 225.5)
PHRASE_REFERENCE = re.compile(r'(?:translate\(|label\(|data-text=|data-label=)"(\w+)"')


def decode_single_array(encoded):
    """Decode one array from the description in the docstring of `encode_arrays`."""
    [(_, length, steps)] = encoded["layout"]
    planes = zlib.decompress(base64.b64decode(encoded["base64"]))
    zigzag = [low + 256 * high for low, high in zip(planes[:length], planes[length:], strict=True)]
    codes = np.cumsum([-(value + 1) // 2 if value % 2 else value // 2 for value in zigzag]).astype(np.int16)
    return np.where(codes == -32768, np.nan, codes / steps)


@given(
    st.lists(
        st.floats(0, 20_000)
        | st.just(np.nan)
        | st.builds(np.add, st.sampled_from(BREAKPOINTS), st.sampled_from((-0.01, 0.01))),
        min_size=1,
    )
)
def test_encoding_is_within_one_step_and_keeps_the_category(concentrations):
    values = np.log1p(concentrations)
    decoded = decode_single_array(encode_arrays({"median": values}, {"median": 50}, build_aqi_scale(OutputSettings())))
    np.testing.assert_allclose(decoded, values, atol=1 / 50)
    breaks = np.log1p(BREAKPOINTS)
    np.testing.assert_array_equal(np.digitize(decoded, breaks), np.digitize(values, breaks))


@pytest.mark.parametrize("language", LANGUAGES.values(), ids=list(LANGUAGES))
def test_every_phrase_that_the_page_references_exists(language):
    package = files("smokecal.maps.page")
    paths = [path for name in ("scripts", "templates") for path in package.joinpath(name).iterdir()]
    keys = {key for path in paths for key in PHRASE_REFERENCE.findall(path.read_text("utf-8"))}
    assert len(keys) > 50
    assert keys - language.phrases.keys() == {"zoom_"}  # a prefix, which the template completes
