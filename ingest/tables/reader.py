"""Detection of the format, the header and the data rows of text, a workbook, JSON, Parquet or a data frame."""

import csv
import io
import json
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from bs4 import UnicodeDammit
lazy from openpyxl import load_workbook
lazy from pyarrow.parquet import ParquetFile

from smokecal.configs.errors import InputError
from smokecal.ingest.common.files import DECOMPRESSION_ERRORS, GIB, MAX_UNPACKED_BYTES, open_bytes, read_head
from smokecal.ingest.tables.values import DUPLICATE_HEADER_SUFFIX, TEXT_DTYPE, format_cell, simplify_heading

type TableInput = str | Path | pd.DataFrame

MAX_TABLE_BYTES = 2 * GIB  # of text that is read whole, or of Parquet at 8 bytes a cell
MAX_DOCUMENT_BYTES = 2**28  # of an unpacked workbook or JSON file, whose cells become Python objects
BLOCK_BYTES = 2**22
CHUNK_CELLS = 7 * 2**19
SEPARATORS = "\t;|,"  # in order of preference, since a comma may be a decimal mark
_SAMPLE_ROWS = 200
_SIGNATURE_LENGTH = 64  # a NUL within this many characters marks a binary format; a later one marks a damaged line
_ZERO_WIDTH_CHARACTERS = re.compile("[\u200b\u2060\ufeff]")  # from web pages, and the BOMs of concatenated files
_TRUNCATION_SAMPLE_ROWS = 8  # rows that must share a number of decimals before the last row is compared with them
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{\]]|\{\s*")')
_NUMBER = re.compile(r"-?[\d.,]+")
_DATE = re.compile(r"\d[-/.]\d\d?[-/.]\d|\d:\d\d|^\d{8,}$")
_FOOTER_NOTE = re.compile(r"\D.*(:| .* ).*")  # a label or at least three words, unlike a site's name
_FOOTER_TOTAL = re.compile(r"(grand)?totals?|average")
_FOOTER_STATISTIC = re.compile(
    r"sum(mary)?|avg|mean|median|(min|max)(imum)?(date|time)?|num|count|std(ev)?|data(percent|precent)?"
)


@dataclass(frozen=True)
class TableSource:
    """A table whose header has been located.

    Attributes
    ----------
    label
        The file's name in messages.
    headings
        One for each column, "" where a column has none.
    header_index
        The number of lines above the header.
    sample
        The first lines as text, from which a layout can be recognized.
    """

    label: str
    headings: list[str]
    header_index: int
    sample: list[str]
    separator: str = field(default=",", kw_only=True)

    @property
    def title(self) -> str:
        """The text above the header."""
        return "\n".join(self.sample[: self.header_index])

    def read(self) -> pd.DataFrame:
        """Return all data rows, as `read_table` does."""
        try:
            return pd.concat(self.iter_chunks(max_bytes=MAX_TABLE_BYTES))
        except MemoryError:
            raise InputError(f"{self.label}: the table does not fit in memory. Split it into parts.") from None

    def iter_chunks(
        self, use_column: Callable[[str], object] = bool, max_bytes: int = MAX_UNPACKED_BYTES
    ) -> Iterator[pd.DataFrame]:
        """Yield the data rows in chunks, with the columns whose heading satisfies `use_column`."""
        counts: Counter[str] = Counter()
        columns = {}
        for index, heading in enumerate(self.headings):
            if heading and use_column(heading):
                columns[heading + DUPLICATE_HEADER_SUFFIX * counts[heading]] = index
                counts[heading] += 1
        for table in self._iter_tables(columns, max_bytes):
            table.attrs = {"source": self.label, "separator": self.separator}
            yield table

    def _iter_tables(self, columns: dict[str, int], max_bytes: int) -> Iterator[pd.DataFrame]:
        raise NotImplementedError


@dataclass(frozen=True)
class DelimitedText(TableSource):
    """A text file, which may be compressed.

    With `on_malformed_line`, a line that was cut short, run into the next or overwritten with NUL bytes is skipped, and
    its number is passed to that callback. Otherwise such a line is an error.
    """

    path: Path
    on_malformed_line: Callable[[int], object] | None = None

    def _iter_tables(self, columns: dict[str, int], max_bytes: int) -> Iterator[pd.DataFrame]:
        stream = _BlockStream(self._iter_body(max_bytes))
        last_line = 0  # the file's last line, if that is a data row
        for frame in self._parse_chunks(stream):
            lines = frame.index + self.header_index + 1
            *cells, overflow = (_categorize(frame[index]) for index in frame)
            is_data = _find_data_rows(cells, self.headings)
            is_too_long = is_data & overflow.notna()
            if is_too_long.any():
                raise InputError(
                    f"{self.label}, line {lines[is_too_long][0]}: the row has more cells than the header. "
                    f"Put quotes around any cell that contains {self.separator!r}, or name the extra column."
                )
            last_line = lines[-1] if is_data[-1] else 0
            data = {heading: _expand_text(cells[index][is_data]) for heading, index in columns.items()}
            yield pd.DataFrame(data, lines[is_data])
        if last_line and _is_truncated(stream.block[-(2**16) :], self.separator):
            raise InputError(
                f"{self.label}, line {last_line}: the file stops in the middle of a row. Download or copy it again; "
                "if the row is complete, end it with a line break."
            )

    def _iter_body(self, max_bytes: int) -> Iterator[str]:
        """Yield blocks of text from the header on."""
        line_number = self.header_index + 1
        for index, block in enumerate(iter_text_blocks(self.path, max_bytes)):
            if index == 0:
                block = block.split("\n", self.header_index)[-1]
            if self.on_malformed_line:
                lines = block.split("\n")
                for row in _find_malformed_lines(lines, self.separator, len(self.headings)):
                    self.on_malformed_line(line_number + row)
                    lines[row] = ""
                block = "\n".join(lines)
            raise_for_nul(block, self.label, line_number)
            line_number += block.count("\n")
            yield block

    def _parse_chunks(self, stream: io.TextIOBase) -> Iterator[pd.DataFrame]:
        try:
            yield from pd.read_csv(
                stream,
                sep=self.separator,
                names=range(len(self.headings) + 1),  # one extra column, for rows that end in a separator
                dtype=TEXT_DTYPE,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
                chunksize=max(CHUNK_CELLS // len(self.headings), 1),
            )
        except pd.errors.ParserError as error:
            if "memory" in str(error):
                raise MemoryError from None
            line = re.search(r"(?:line|row) (\d+)", str(error))
            location = f", near line {int(line[1]) + self.header_index}" if line else ""
            raise InputError(
                f"{self.label}{location}: the rows do not fit the header. Put quotes around any cell that contains "
                f"{self.separator!r}, and close every quote."
            ) from None


@dataclass(frozen=True)
class Worksheet(TableSource):
    """A sheet of typed cells, which may have a title and a footer."""

    cells: pd.DataFrame

    def _iter_tables(self, columns: dict[str, int], max_bytes: int) -> Iterator[pd.DataFrame]:
        body = self.cells.iloc[self.header_index :]
        cells = [_categorize(body[index]) for index in body]
        is_data = _find_data_rows(cells, self.headings)
        data = {heading: _infer_type(cells[index][is_data]) for heading, index in columns.items()}
        yield pd.DataFrame(data, body.index[is_data] + 1)


@dataclass(frozen=True)
class Records(TableSource):
    """Named, typed columns: JSON, Parquet or a data frame. The first record counts as line 2, as in a CSV file."""

    frame: pd.DataFrame

    def _iter_tables(self, columns: dict[str, int], max_bytes: int) -> Iterator[pd.DataFrame]:
        data = {heading: _normalize_column(self.frame.iloc[:, index]) for heading, index in columns.items()}
        yield pd.DataFrame(data, pd.RangeIndex(2, len(self.frame) + 2)).dropna(how="all")


def read_table(source: TableInput) -> pd.DataFrame:
    """Read a table as a user saved it.

    Parameters
    ----------
    source
        A data frame, or the path of delimited text, an .xlsx workbook, JSON records or Parquet.

    Returns
    -------
    The data rows, indexed by line number, without titles, comments, empty rows, repeated headers and footers. Text is
    trimmed and empty cells are missing. Numbers and timestamps keep their type if the source stores one.
    """
    return open_table(source).read()


def open_table(source: TableInput) -> TableSource:
    """Detect the format of `source` and locate its header."""
    if isinstance(source, pd.DataFrame):
        has_named_index = any(name is not None and name not in source.columns for name in source.index.names)
        return _open_records("DataFrame", source.reset_index(allow_duplicates=True) if has_named_index else source)
    path = Path(source)
    try:
        if is_workbook(path):
            return _open_worksheet(path)
        head = read_head(path)
        if head.startswith(b"PAR1"):
            return _open_records(str(path), _read_parquet(path))
        if _JSON.match(head):
            return _open_records(str(path), _read_json(path))
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: the JSON is invalid or cut off ({error.msg}). "
            "Correct it, or download it again."
        ) from None
    except MemoryError:
        raise InputError(f"{path}: the table does not fit in memory. Split it into parts.") from None
    except (*DECOMPRESSION_ERRORS, LookupError, TypeError, SyntaxError) as error:
        cause = type(error).__name__
        raise InputError(f"{path}: the file is cut off or damaged ({cause}). Download or save it again.") from None
    return _open_text(path)


def is_workbook(path: Path) -> bool:
    """Return whether `path` is an .xlsx file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except DECOMPRESSION_ERRORS:
        return False


def iter_text_blocks(path: Path, max_bytes: int, code_page: str = "windows-1252") -> Iterator[str]:
    """Yield a file's text in blocks of whole lines that end in LF. Text that is not Unicode is in `code_page`."""
    with open_bytes(path, max_bytes) as stream:
        while block := stream.read(BLOCK_BYTES) + stream.readline(BLOCK_BYTES):
            text = UnicodeDammit(block, user_encodings=["utf-8", code_page, "latin-1"]).unicode_markup or ""
            text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
            has_overlong_line = len(block) == 2 * BLOCK_BYTES and "\n" not in text[-(2**20) :]
            if "\0" in text[:_SIGNATURE_LENGTH] or has_overlong_line:
                raise InputError(f'{path}: this is not text, or is damaged. Save the table as "CSV UTF-8" or .xlsx.')
            yield text


def raise_for_nul(text: str, label: str, first_line: int = 1) -> None:
    """Raise an InputError that names the line of the first NUL in `text`. A parser would silently end a cell there."""
    if "\0" in text:
        line_number = first_line + text.count("\n", 0, text.index("\0"))
        raise InputError(f"{label}, line {line_number}: it contains NUL bytes. Delete it, or copy the file again.")


class _BlockStream(io.TextIOBase):
    """A readable stream over blocks of text. `block` is the current one."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.block = ""
        self._blocks = blocks
        self._position = 0

    def read(self, size: int | None = -1) -> str:
        if self._position >= len(self.block) and (block := next(self._blocks, "")):
            self.block = block
            self._position = 0
        start = self._position
        self._position += size if size and size > 0 else len(self.block)
        return self.block[start : self._position]


def _open_text(path: Path) -> DelimitedText:
    """Open a text file with the separator that gives the most rows of equal width."""
    first_block = next(iter_text_blocks(path, MAX_UNPACKED_BYTES))
    sample = first_block[: 2**20].split("\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS]
    try:
        splits = {separator: _split_rows(sample, separator) for separator in SEPARATORS}
    except csv.Error as error:
        raise InputError(f'{path}: this is not a table ({error}). Save it as "CSV UTF-8".') from None
    separator = max(SEPARATORS, key=lambda candidate: _find_modal_width(splits[candidate])[1])
    index, headings = _find_header(splits[separator], path)
    return DelimitedText(str(path), headings, index, sample, path, separator=separator)


def _open_worksheet(path: Path) -> Worksheet:
    """Open the workbook's only sheet of data. A sheet without numbers is assumed to contain notes."""
    sheets = _read_sheets(path)
    numeric_row_counts = {
        title: sum(any(isinstance(cell, int | float | date) for cell in row) for row in rows)
        for title, rows in sheets.items()
    }
    titles = [title for title, count in numeric_row_counts.items() if count > 1]
    if len(titles) > 1:
        raise InputError(f'{path}: the sheets "{titles[0]}" and "{titles[1]}" both contain data. Save each as a file.')
    rows = sheets[max(sheets, key=lambda title: numeric_row_counts[title])]
    width = max(map(len, rows), default=0)
    _check_unpacked_size(path, width * len(rows))
    cells = pd.DataFrame([[*row, *[None] * (width - len(row))] for row in rows], dtype=object)
    sample = _format_rows(cells)
    index, headings = _find_header(dict(enumerate(sample)), path)
    return Worksheet(str(path), headings, index, [",".join(row) for row in sample], cells)


def _read_sheets(path: Path) -> dict[str, list[tuple[Any, ...]]]:
    """Return the rows of cell values of each sheet, by its title."""
    sheets: dict[str, list[tuple[Any, ...]]] = {}
    cell_count = 0
    with path.open("rb") as file:
        _check_unpacked_size(path, sum(member.file_size for member in zipfile.ZipFile(file).infolist()))
        for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # writers often store them incorrectly
            sheets[sheet.title] = []
            for row in sheet.iter_rows(values_only=True):
                cell_count += len(row)
                _check_unpacked_size(path, 8 * cell_count)
                sheets[sheet.title].append(row)
    return sheets


def _open_records(label: str, frame: pd.DataFrame) -> Records:
    headings = [_normalize_text(format_cell(heading)) for heading in frame.columns]
    return Records(label, headings, 0, [",".join(headings)], frame)


def _read_json(path: Path) -> pd.DataFrame:
    """Read a list of records: bare (AirNow), under "Data" (AQS) or "results" (OpenAQ), or as "fields" (PurpleAir)."""
    with open_bytes(path, MAX_DOCUMENT_BYTES) as stream:
        document = json.load(stream)
    if isinstance(document, dict) and "fields" in document:
        sensor = {"sensor_index": document["sensor_index"]} if "sensor_index" in document else {}
        document = [sensor | dict(zip(document["fields"], row, strict=True)) for row in document["data"]]
    records = (
        document
        if isinstance(document, list)
        else document.get("Data") or document.get("results") or document.get("data")
    )
    if not records:
        raise InputError(f"{path}: this JSON document contains no rows, or is an error response. Check the request.")
    return pd.json_normalize(records)


def _read_parquet(path: Path) -> pd.DataFrame:
    with open_bytes(path, MAX_TABLE_BYTES) as stream:
        file = ParquetFile(io.BytesIO(stream.read()))
    _check_unpacked_size(path, 8 * file.metadata.num_rows * file.metadata.num_columns, MAX_TABLE_BYTES)
    return file.read().to_pandas(ignore_metadata=True)


def _check_unpacked_size(path: Path, byte_count: int, max_bytes: int = MAX_DOCUMENT_BYTES) -> None:
    if byte_count > max_bytes:
        raise InputError(f"{path}: it unpacks to more than {max_bytes >> 20} MiB. Split it, or save it as CSV.")


def _split_rows(lines: list[str], separator: str) -> dict[int, list[str]]:
    """Return the cells of each row, by the index of its first line."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows = {}
    line_index = 0
    for row in reader:
        rows[line_index] = [cell.strip() for cell in row]
        line_index = reader.line_num
    return rows


def _format_rows(cells: pd.DataFrame) -> list[list[str]]:
    rows = cells.iloc[:_SAMPLE_ROWS].to_numpy().tolist()
    return [["" if pd.isna(cell) else format_cell(cell).strip() for cell in row] for row in rows]


def _find_modal_width(rows: dict[int, list[str]]) -> tuple[int, int]:
    """Return the most frequent row width above 1, and its number of rows."""
    width_counts = Counter(len(row) for row in rows.values() if len(row) > 1)
    return width_counts.most_common(1)[0] if width_counts else (1, 0)


def _find_header(rows: dict[int, list[str]], path: Path) -> tuple[int, list[str]]:
    """Return the index and the headings of the fullest row above the first row with a number."""
    # R and pandas leave the first heading empty, so that cell counts as filled.
    fill_counts = {
        index: sum(map(bool, row)) + (not row[0]) for index, row in rows.items() if any(row) and not _is_comment(row[0])
    }
    if not fill_counts:
        raise InputError(f"{path}: the file contains no table. It needs a row of column names, then the data.")

    def is_textual(index: int) -> bool:
        return not any(map(_NUMBER.fullmatch, rows[index]))

    # Rows with more cells than the table has columns are titles if a full row of headings follows them.
    width = _find_modal_width(rows)[0]
    first_full = next((index for index, count in fill_counts.items() if count == len(rows[index]) == width), None)
    if first_full is not None and width > 1 and not any(re.search(r"^\W?\d", cell) for cell in rows[first_full]):
        fill_counts = {index: count for index, count in fill_counts.items() if index >= first_full or count <= width}
    min_fill_count = 0.75 * max(fill_counts.values())
    candidates = [index for index, count in fill_counts.items() if count >= min_fill_count]
    header_index = max(takewhile(is_textual, candidates), key=fill_counts.__getitem__, default=candidates[0])
    return header_index, [_normalize_text(cell) for cell in rows[header_index]]


def _is_comment(cell: object) -> bool:
    return isinstance(cell, str) and cell.startswith("# ")


def _normalize_text(cell: str) -> str:
    """Return `cell` in Unicode's composed form with single spaces, so that visually equal ids compare equal."""
    return " ".join(unicodedata.normalize("NFC", _ZERO_WIDTH_CHARACTERS.sub("", cell)).split())


def _categorize(column: pd.Series) -> pd.Categorical:
    """Return `column` with its text normalized, as a categorical, so that each distinct cell is processed once."""
    raw_codes, raw_cells = pd.factorize(column)
    cells = [(_normalize_text(cell) or None) if isinstance(cell, str) else cell for cell in raw_cells.tolist()]
    codes, categories = pd.factorize(np.fromiter(cells, object, len(cells)))
    return pd.Categorical.from_codes(np.append(codes, -1)[raw_codes], pd.Index(categories, object), validate=False)


def _expand_text(column: pd.Categorical) -> pd.api.extensions.ExtensionArray:
    return pd.array(column.categories, TEXT_DTYPE).take(column.codes, allow_fill=True)


def _infer_type(column: pd.Categorical) -> pd.api.extensions.ExtensionArray:
    """Return Python objects as numbers, timestamps or text. A column of both numbers and text keeps both."""
    column = column.remove_unused_categories()
    cells = column.categories
    kind = pd.api.types.infer_dtype(cells)
    with suppress(ValueError, OverflowError, TypeError):  # several time zones, or an integer beyond 64 bits
        if kind in ("datetime", "date"):
            return pd.to_datetime(cells).array.take(column.codes, allow_fill=True)
        if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
            numbers = cells.astype("Int64" if kind == "integer" else float)
            return numbers.array.take(column.codes, allow_fill=True)
    values = [cell if type(cell) in (int, float) else format_cell(cell) for cell in cells]
    is_text = all(isinstance(value, str) for value in values)
    return pd.array(values, TEXT_DTYPE if is_text else object).take(column.codes, allow_fill=True)


def _normalize_column(column: pd.Series) -> Any:
    """Return a typed column as an array of numbers, timestamps or normalized text."""
    if column.dtype.kind == "f":
        values = column.to_numpy(float, na_value=np.nan)
        return _round_to_single_precision(values) if column.dtype.itemsize < 8 else values
    if column.dtype.kind in "iuM":
        return column.array
    if column.dtype.kind == "O" and not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(object).map(lambda cell: cell if pd.api.types.is_scalar(cell) else str(cell))
    return _infer_type(_categorize(column))


def _round_to_single_precision(values: np.ndarray) -> np.ndarray:
    """Round to 7 significant digits, so that a 32-bit 12.3 does not become 12.300000191."""
    magnitudes = np.where(np.isfinite(values) & (values != 0), np.abs(values), 1)
    scales = 10 ** (6 - np.floor(np.log10(magnitudes)))
    return np.round(values * scales) / scales


def _find_data_rows(columns: list[pd.Categorical], headings: list[str]) -> np.ndarray:
    """Return a mask of the rows that are not empty, a comment, a copy of the header or part of the footer."""
    fill_counts = sum(column.notna().astype(np.int32) for column in columns)
    heading_counts = sum((column == name).astype(np.int32) for column, name in zip(columns, headings, strict=True))
    is_comment = columns[0].isin(list(filter(_is_comment, columns[0].categories.tolist())))
    is_data = np.asarray((fill_counts > heading_counts) & ~is_comment)
    rows = np.flatnonzero(is_data)
    for row in rows[::-1]:
        if not _is_footer(columns, row, rows):
            break
        is_data[row] = False
    return is_data


def _is_footer(columns: list[pd.Categorical], row: int, data_rows: np.ndarray) -> bool:
    """Return whether `row` is a note or a summary statistic. A label alone is not enough: a site may be called SUM."""

    def format_row(index: int) -> list[str]:
        return [format_cell(column[index]) if column.codes[index] >= 0 else "" for column in columns]

    cells = format_row(row)
    if len(columns) > 2 and not any(cells[1:]) and _FOOTER_NOTE.fullmatch(cells[0]):
        return True
    label = simplify_heading(next(filter(None, cells), ""))
    is_total = _FOOTER_TOTAL.fullmatch(label) is not None
    if not (is_total or _FOOTER_STATISTIC.fullmatch(label)):
        return False
    typical = format_row(data_rows[(len(data_rows) - 1) // 4])
    if date_indices := [index for index, cell in enumerate(typical) if _DATE.search(cell)]:
        return not _DATE.search(cells[date_indices[0]])
    has_unusual_gap = any(
        not cell and (column.codes[data_rows] < 0).mean() < 0.5
        for cell, column in zip(cells[1:], columns[1:], strict=True)
    )
    return is_total or typical[0][:1].isdigit() or has_unusual_gap


def _find_malformed_lines(lines: list[str], separator: str, column_count: int) -> list[int]:
    """Return the indices of lines that have a NUL, overflow the header, or differ in width from both neighbors."""
    indices = np.array([index for index, line in enumerate(lines) if line.strip()], int)
    widths = np.array([lines[index].count(separator) + 1 for index in indices], int)
    padded = np.pad(widths, 1)
    is_isolated = (widths != padded[:-2]) & (widths != padded[2:]) & (widths != column_count) & (len(widths) > 2)
    has_nul = np.array(["\0" in lines[index] for index in indices], bool)
    return indices[is_isolated | has_nul | (widths > column_count + 1)].tolist()


def _is_truncated(tail: str, separator: str) -> bool:
    """Return whether the last line has no line break, ends in a number, and is shorter than the lines before it."""
    lines = tail.rsplit("\n", _TRUNCATION_SAMPLE_ROWS + 1)[1:]
    if len(lines) < 2 or not re.search(r"[-\d.]$", lines[-1]):
        return False
    rows = [next(csv.reader([line], delimiter=separator)) or [""] for line in lines]
    matches = (re.fullmatch(r"\s*-?\d*[.,](\d*)", row[-1]) for row in rows)
    *decimals, last_decimals = (len(match[1]) if match else 0 for match in matches)
    lacks_digits = len(decimals) == _TRUNCATION_SAMPLE_ROWS and last_decimals < min(decimals) == max(decimals)
    return lacks_digits or len(rows[-1]) < min(map(len, rows[:-1]))
