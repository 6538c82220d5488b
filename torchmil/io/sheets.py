"""The cells of one sheet of an xlsx file."""

import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from torchmil.errors import InputError, import_extra, listing, one_line
from torchmil.limits import MAX_TABLE_BYTES


def sheet_values(content: bytes, path: Path, name: str | None) -> Iterator[list[Any]]:
    """Each row of the named sheet, or of the first with a table. A merged cell counts in all its places."""
    import_extra("openpyxl", "formats", f"{path}: reading xlsx")
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.utils import range_boundaries

    try:
        entries = zipfile.ZipFile(io.BytesIO(content)).infolist()
        if sum(entry.file_size for entry in entries) > MAX_TABLE_BYTES:
            raise InputError(f"{path}: unpacked, the file is over the limit of {MAX_TABLE_BYTES >> 20} MiB")
        reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=True)
        reader.read()
        sheet = _choose(reader.wb.worksheets, path, name)
        # openpyxl lists merged cells only when it builds every cell of the book in memory.
        part = next(link.target for entry, link in reader.parser.find_sheets() if entry.name == sheet.title)
        merged = re.findall(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", reader.archive.read(part))
        yield from _spread(sheet, [range_boundaries(cells.decode()) for cells in merged])
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path}: not a readable xlsx file: {one_line(error)}") from error


def _width(values: Any) -> int:
    return sum(value is not None for value in values)


def _choose(sheets: list[Any], path: Path, name: str | None) -> Any:
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs write wrong ones
    if name is not None:
        for sheet in sheets:
            if sheet.title.strip().casefold() == str(name).strip().casefold():
                return sheet
        raise InputError(f"{path}: no sheet {name!r}; `sheet` takes {listing(s.title for s in sheets)}")
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
    tables = [s for s in visible if any(_width(row) > 1 for row in islice(s.values, 1000))] or visible[:1]
    if len(tables) > 1:
        warnings.warn(
            f"{path}: read the sheet {tables[0].title!r}, and not {listing(s.title for s in tables[1:])}; "
            "choose one with `sheet`",
            stacklevel=2,
        )
    return tables[0]


def _spread(sheet: Any, merged: list[tuple[int, int, int, int]]) -> Iterator[list[Any]]:
    starting = defaultdict(list)
    for left, top, right, bottom in merged:
        starting[top].append((left - 1, right, bottom))
    spans: list[tuple[int, int, int, Any]] = []
    for line, cells in enumerate(sheet.values, 1):
        values = list(cells)
        spans = [span for span in spans if span[2] >= line]
        if _width(values) > 1:  # a title that is merged across the table stays one cell
            spans += [(*span, values[span[0]]) for span in starting.get(line, ()) if span[0] < len(values)]
        for left, right, _, value in spans:
            values += [None] * (right - len(values))
            values[left:right] = [value] * (right - left)
        yield values
