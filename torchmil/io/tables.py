"""Delimited text, spreadsheets and JSON as rows of text cells, however they were saved."""

import csv
import io
import json
import re
import unicodedata
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from torchmil.core.errors import (
    MAX_TABLE_BYTES,
    MAX_TABLE_CELLS,
    MAX_TABLE_COLUMNS,
    InputError,
    import_extra,
    listing,
    one_line,
)
from torchmil.core.types import Record

# A file's bytes as text.

# In order of preference. Left to itself, the library takes a few Russian words in UTF-8 for Windows-1252.
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
_ADVICE = "save the file as UTF-8, or name a label table's encoding with `encoding`, such as cp1251 or gbk"


def decode_text(content: bytes, path: Path, encoding: str | None = None) -> str:
    """Unicode or Windows-1252, or else the named encoding, with any line endings."""
    text = _detected(content, path) if encoding is None else _named(content, path, encoding)
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


def _named(content: bytes, path: Path, encoding: str) -> str:
    try:
        return content.decode(encoding)
    except LookupError as error:
        raise InputError(
            f"the encoding {encoding!r} is unknown; try utf-8, cp1251, gbk or the like"
        ) from error
    except UnicodeError as error:
        raise InputError(f"{path}: not text in {encoding}; give another `encoding` ({error})") from error


def _detected(content: bytes, path: Path) -> str:
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=100.0, preemptive_behaviour=False)
    texts = {each.encoding: str(each) for match in matches for each in (match, *match.submatch)}
    # No table holds NUL, and the wrong kind of UTF-16 leaves none of its punctuation.
    readings = {
        name: text
        for name, text in texts.items()
        if "\0" not in text and (not name.startswith("utf_16_") or re.search("[\n,:]", text))
    }
    if not readings:
        raise InputError(f"{path}: not text in UTF-8, UTF-16 or Windows-1252; {_ADVICE}")
    name = min(readings, key=_ENCODINGS.index)
    if name == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f][^\s,;|\"]{0,20}", readings[name])):
        warnings.warn(
            f"{path}: not Unicode, so it is read as Windows-1252, which gives {word[0]!r}; "
            f"if that is garbled, {_ADVICE}",
            stacklevel=2,
        )
    return readings[name]


# The cells of one sheet of an xlsx file.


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


# The terms in the JSON that labelling tools write: COCO's files, and Label Studio's and VIA's cells.


def is_coco(content: Record) -> bool:
    return all(isinstance(content.get(key), list) for key in ("images", "annotations", "categories"))


def coco_records(content: Record) -> list[Record]:
    """A record for each image, with the names of its annotations' categories as its terms."""
    names = {category["id"]: category["name"] for category in content["categories"]}
    terms: dict[Any, list[str]] = {image["id"]: [] for image in content["images"]}
    for annotation in content["annotations"]:
        segments = annotation.get("segments_info", [annotation])  # the panoptic layout has several
        terms[annotation["image_id"]] += [names[segment["category_id"]] for segment in segments]
    return [
        {"image": image["file_name"], "terms": terms[image["id"]]} | _own_fields(image)
        for image in content["images"]
    ]


def _own_fields(image: Record) -> Record:
    """Such as a patient's id."""
    return {key: value for key, value in image.items() if key != "file_name" and isinstance(value, str | int)}


def chosen_terms(value: Any) -> list[str] | None:
    """What was chosen in one parsed cell, or None if its layout is of no known tool.

    >>> chosen_terms({"choices": ["cat", "dog"]}), chosen_terms([{"x": 3, "rectanglelabels": ["cow"]}])
    (['cat', 'dog'], ['cow'])
    >>> chosen_terms({"animals": {"cat": True, "dog": False}}), chosen_terms({"x": 3})
    (['cat'], None)
    """
    if isinstance(value, list):
        parts = [chosen_terms(item) for item in value]
        return None if None in parts else [term for part in parts for term in part or ()]
    if not isinstance(value, dict):
        return [str(value)]
    if "taxonomy" in value:
        return [str(path[-1]) for path in value["taxonomy"]]
    if keys := [key for key in value if key.endswith(("choices", "labels"))]:
        return chosen_terms([value[key] for key in keys])
    if all(isinstance(ticked, bool) for ticked in value.values()):
        return [term for term, ticked in value.items() if ticked]
    return chosen_terms(*value.values()) if len(value) == 1 and not _is_number(*value.values()) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


# Any table as rows.

LIST_MARK = "\x1f"  # follows each item of a JSON list, so that the items may hold any punctuation


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's contents, refused by its size before it is read."""
    try:
        if path.stat().st_size > limit:
            raise InputError(f"{path}: the file is over the limit of {limit >> 20} MiB")
        with path.open("rb") as file:
            return file.read() if path.is_file() else file.read(limit)
    except OSError as error:
        raise InputError(f"{path}: cannot read: {error.strerror or error}") from error


def clean(cell: str) -> str:
    """Without stray or invisible spaces, and without the apostrophe that keeps a formula from running."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).replace("\xa0", " ").strip("\u200b\ufeff")
    cell = cell if cell.endswith(LIST_MARK) else cell.strip()
    if cell.startswith('="') and cell.endswith('"'):  # how spreadsheets are made to keep leading zeros
        return cell[2:-1]
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def read_rows(path: Path, encoding: str | None = None, sheet: str | None = None) -> list[Row]:
    """The rows that are not blank. For JSON the first is a header made of the records' keys."""
    content = read_bytes(path, MAX_TABLE_BYTES)
    if content.startswith(b"PK\x03\x04"):
        values = sheet_values(content, path, sheet)
        rows: Iterator[Row] = (Row(line, list(map(_text, row))) for line, row in enumerate(values, 1))
    elif content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: an old or encrypted Excel file; save it as xlsx or CSV")
    elif sheet is not None:
        raise InputError(f"{path}: is no xlsx file, so `sheet` does not apply")
    else:
        text = decode_text(content, path, encoding)
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(
            r'\s*(\[\s*)?\{\s*"', text
        )
        rows = _json_rows(text, path) if is_json else delimited_rows(text, path)
    table, cells = [], 0
    for line, row in rows:
        cells += len(row)
        if len(row) > MAX_TABLE_COLUMNS or cells > MAX_TABLE_CELLS:
            raise InputError(
                f"{path}, line {line}: over the limit of {MAX_TABLE_COLUMNS:,} columns "
                f"or {MAX_TABLE_CELLS:,} cells"
            )
        if any(row := [clean(cell) for cell in row]):
            table.append(Row(line, row))
    if not table:
        raise InputError(f"{path}: the table is empty")
    return table


def delimited_rows(text: str, path: Path) -> Iterator[Row]:
    """Rows split at commas, semicolons, tabs or bars."""
    if declared := re.match(r'"?sep=(.)"?[,;]*\n', text):  # Excel's own hint
        delimiter, text = declared[1], text[declared.end() - 1 :]
    else:
        delimiter = _delimiter(text[:200_000])
    text = re.sub(rf'" +(?={re.escape(delimiter)}|\n|$)', '"', text)
    reader = csv.reader(
        _lines(text, delimiter, path), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: broken quotes or an overlong cell ({error})") from error


def _lines(text: str, delimiter: str, path: Path) -> Iterator[str]:
    for number, match in enumerate(re.finditer(r"[^\n]*\n|[^\n]+", text), 1):
        if match[0].count(delimiter) > MAX_TABLE_COLUMNS:
            raise InputError(f"{path}, line {number}: over the limit of {MAX_TABLE_COLUMNS:,} columns")
        yield match[0]


def _delimiter(sample: str) -> str:
    """The one that cuts the most of the first lines into the same number of cells.

    Semicolons and bars also stand between terms, but never in the header, and not on every line alike.
    """
    lines = list(islice((line for line in sample.split("\n") if line.strip() and line[0] != "#"), 60))

    def fit(delimiter: str) -> int:
        counts = (re.sub(r'"[^"]*"', "", line).count(delimiter) for line in lines)
        return max(Counter(count for count in counts if count).values(), default=0)

    return max("\t,;|", key=fit)


def _text(value: Any) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        return json.dumps(value)
    if isinstance(value, list):
        return "".join(_text(item) + LIST_MARK for item in value) or LIST_MARK
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value)


class _Object(Record):
    """A JSON object that remembers the values of a repeated key."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs

    def check_keys(self, path: Path, line: int) -> None:
        if lost := [key for key, value in self.pairs if self[key] is not value and self[key] != value]:
            raise InputError(f"{path}, line {line}: the key {lost[0]!r} has two values; keep one")


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    records = [(line, _flat(record, path, line)) for line, record in _json_records(text, path)]
    header = list(dict.fromkeys(key for _, record in records for key in record))
    if len(header) > MAX_TABLE_COLUMNS or len(header) * len(records) > MAX_TABLE_CELLS:
        raise InputError(
            f"{path}: {len(records):,} records x {len(header):,} keys is over the limit of "
            f"{MAX_TABLE_COLUMNS:,} columns or {MAX_TABLE_CELLS:,} cells"
        )
    yield Row(1, header)
    for line, record in records:
        yield Row(line, [_text(record.get(key)) for key in header])


def _flat(record: Any, path: Path, line: int) -> Record:
    """One record, with a nested ``{term: mark}`` object spread into columns."""
    if not isinstance(record, dict):
        raise InputError(f"{path}, line {line}: expected an object with an image and its terms")
    nested = [key for key, value in record.items() if isinstance(value, dict) and "choices" not in value]
    for part in (record, *(record[key] for key in nested)):
        if isinstance(part, _Object):
            part.check_keys(path, line)
    flat = {key: value for key, value in record.items() if key not in nested}
    if len(nested) == 1 and not any(isinstance(value, list) for value in flat.values()):
        flat.update(record[nested[0]])
    return flat


def _json_records(text: str, path: Path) -> list[tuple[int, Any]]:
    """JSON Lines, a list of records, such a list under one key, an ``{image: terms}`` object, or COCO."""
    decoder, values, at, line = json.JSONDecoder(object_pairs_hook=_Object), [], 0, 1
    start = re.compile(r"\S")
    try:
        while match := start.search(text, at):
            line += text.count("\n", at, match.start())
            value, at = decoder.raw_decode(text, match.start())
            values.append((line, value))
            line += text.count("\n", match.start(), at)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {line}: not usable JSON: {one_line(error)}") from error
    if len(values) != 1:
        return values
    value = values[0][1]
    if isinstance(value, _Object) and is_coco(value):
        try:
            value = coco_records(value)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: is laid out like COCO's, but lacks the key or id {error}") from error
    elif isinstance(value, _Object):
        lists = [
            item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)
        ]
        if len(lists) == 1:
            value.check_keys(path, 1)
            value = lists[0]
        elif any(map(is_image_header, value)):
            value.check_keys(path, 1)
            lengths = {len(item) if isinstance(item, list) else 0 for item in value.values()}
            by_column = len(lengths) == 1 and 0 not in lengths
            value = [dict(zip(value, row)) for row in zip(*value.values())] if by_column else [value]
        else:
            value = [{"image": image, "terms": terms} for image, terms in value.pairs]
    return list(enumerate(value, 1)) if isinstance(value, list) else values


def header_key(cell: str) -> str:
    """A header without case, spaces or punctuation.

    >>> header_key(" Patient_ID ")
    'patientid'
    """
    return re.sub(r"[\W_]", "", cell.casefold())


def is_image_header(cell: str) -> bool:
    """Whether a column of that name holds the images' or the bags' names."""
    kinds = "image|img|file|photo|picture|slide|bag|tile|wsi"
    return bool(re.fullmatch(rf"({kinds})(file)?(s|names?|paths?|id)?|path", header_key(cell)))
