"""Weka's relational ARFF: a name, a quoted bag of instances, and one or more labels per row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchmil.errors import InputError
from torchmil.io.bags.tables import Labelled, class_targets, pack, parse_numbers
from torchmil.io.tables import read_bytes
from torchmil.io.text import decode_text
from torchmil.limits import MAX_BAG_TEXT_BYTES

_QUOTED = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_FIELD = re.compile(rf"""\s*+({_QUOTED}|[^,\t'"]*+)(\s*+,| *+\t(?=\s*+\S)|\s*+$)""")
# A % inside a word, as in a%20b or {25%,50%}, starts a comment only if no values can follow it.
_BEFORE_COMMENT = re.compile(rf"""(?:{_QUOTED}|[^%'"]++|(?<=[^\s,'"}}])%(?! |[^,\t'"}}]++$))*+(?=%)""")
_ATTRIBUTE = re.compile(rf"@attribute\s++({_QUOTED}|[^\s{{]++)\s*+(.+)", re.IGNORECASE)
_WEIGHT = re.compile(r"\{[\d.eE+\- ]++\}$")
_ESCAPES = {"n": "\n", "r": "\n", "t": "\t"}


@dataclass
class _Attribute:
    name: str
    values: list[str] | None = None  # if nominal
    columns: list["_Attribute"] | None = field(default=None)  # if relational


def _unquote(text: str) -> str:
    if text[:1] not in ("'", '"'):
        return text.strip()
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text[1:-1])


def _without_comment(line: str) -> str:
    match = _BEFORE_COMMENT.match(line) if "%" in line else None
    return (match[0] if match else line).strip()


def _fields(text: str, where: str) -> list[str]:
    """Values between commas or tabs."""
    if "'" not in text and '"' not in text and "\t" not in text:
        return [cell.strip() for cell in text.split(",")]
    fields, at = [], 0
    while match := _FIELD.match(text, at):
        fields.append(_unquote(match[1]))
        if match.end() == len(text) and not match[2].endswith(","):
            return fields
        at = match.end()
    raise InputError(f"{where}: a quote is not closed, or stands inside a value")


def _header(lines: Iterator[tuple[str, str]], path: Path) -> list[_Attribute]:
    attributes: list[_Attribute] = []
    current = attributes
    for where, line in lines:
        keyword = line.split()[0].lower()
        if keyword == "@data":
            if current is not attributes:
                raise InputError(f"{where}: the relational attribute has no @end")
            return attributes
        if keyword == "@end":
            current = attributes
        elif match := _ATTRIBUTE.match(line):
            attribute, kind = _Attribute(_unquote(match[1])), match[2].strip()
            current.append(attribute)
            if kind.startswith("{"):
                attribute.values = _fields(kind[1:].rpartition("}")[0], where)
            elif kind.lower().startswith("relational"):
                if current is not attributes:
                    raise InputError(f"{where}: a bag inside a bag is not supported")
                current = attribute.columns = []
        elif keyword != "@relation":
            raise InputError(f"{where}: expected @relation, @attribute, @end or @data, found {line[:30]!r}")
    raise InputError(f"{path}: not an ARFF file: it has no @data line")


def _instances(text: str, columns: list[_Attribute], where: str) -> np.ndarray:
    """A nominal feature becomes one column per value, unless its values are numbers."""
    rows = [_fields(row.strip().removesuffix(","), where) for row in text.split("\n") if row.strip()]
    if not rows or text == "?":
        raise InputError(f"{where}: the bag is {'a missing value (?)' if rows else 'empty'}")
    for row in rows:
        if len(row) != len(columns):
            raise InputError(
                f"{where}: an instance has {len(row)} values, but the header declares {len(columns)}"
            )
    for i in reversed(range(len(columns))):
        values = columns[i].values
        if values and not all(re.fullmatch(r"[+-]?[\d.]+", value) for value in values):
            for row in rows:
                if row[i] not in (*values, "?"):
                    raise InputError(f"{where}: {row[i]!r} is not a value of {columns[i].name!r}")
                row[i : i + 1] = ["?" if row[i] == "?" else str(int(row[i] == value)) for value in values]
    return parse_numbers([cell for row in rows for cell in row], where).reshape(len(rows), -1)


def read_arff(path: Path) -> Labelled:
    """Read a single-label or multi-label file. Row weights are ignored."""
    text = decode_text(read_bytes(path, MAX_BAG_TEXT_BYTES), path)
    numbered = enumerate((_without_comment(line) for line in text.split("\n")), 1)
    lines = ((f"{path}, line {number}", line) for number, line in numbered if line)
    attributes = _header(lines, path)
    relational = [i for i, attribute in enumerate(attributes) if attribute.columns]
    if len(relational) != 1:
        raise InputError(f"{path}: needs exactly one relational attribute, the bag; found {len(relational)}")
    bag = relational[0]
    # The bag's name stands just before it; MEKA puts labels before that, Weka and Mulan after the bag.
    label_at = [i for i in range(len(attributes)) if i not in (bag - 1, bag)]
    names: list[str] = []
    parts, labels = [], []
    for where, line in lines:
        if line.startswith("{"):
            raise InputError(f"{where}: sparse ARFF rows are not supported")
        fields = _fields(_WEIGHT.sub("", line).rstrip(", \t"), where)
        if len(fields) != len(attributes):
            raise InputError(f"{where}: {len(fields)} fields, but the header declares {len(attributes)}")
        names.append(fields[bag - 1] if bag else str(len(names)))
        parts.append(_instances(fields[bag], attributes[bag].columns or [], f"{where}, bag {names[-1]!r}"))
        for i in label_at:
            if fields[i] not in (*(attributes[i].values or [fields[i]]), "?"):
                raise InputError(f"{where}: {fields[i]!r} is not a value of {attributes[i].name!r}")
        labels.append([fields[i] for i in label_at])
    bags = pack(parts, names, path)
    blocks, terms = [], []
    for i, column in zip(label_at, zip(*labels)):
        name = attributes[i].name
        if len(label_at) == 1 and name.lower() in ("class", "label"):
            name = "positive"  # as in the formats that give it no name
        block, found = class_targets(column, name, attributes[i].values or ())
        if block is not None:
            blocks.append(block)
            terms += [term if len(label_at) == 1 or term == name else f"{name}={term}" for term in found]
    return bags, np.concatenate(blocks, axis=1) if blocks else None, terms
