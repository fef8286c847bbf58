import csv

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from smokecal.maps.writers.tables import write_csv


def write_and_read(table, path):
    write_csv(table, path)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_formulas_become_text_and_numbers_stay_numbers(tmp_path):
    table = pd.DataFrame({"=a": ["=1+1", " @x", None], "n": [-1.5, 2, 3], "kind": pd.Categorical(["+x", "é", "é"])})
    assert write_and_read(table, tmp_path / "t.csv") == [
        ["'=a", "n", "kind"],
        ["'=1+1", "-1.5", "'+x"],
        ["' @x", "2.0", "é"],
        ["", "3.0", "é"],
    ]


@given(st.text('=+-@\t\r\n ,"a1'))
def test_any_text_is_one_cell_and_not_a_formula(tmp_path_factory, text):
    _, (cell, number) = write_and_read(
        pd.DataFrame({"name": [text], "n": [1]}), tmp_path_factory.getbasetemp() / "t.csv"
    )
    assert cell in (text, f"'{text}")
    assert number == "1"
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
