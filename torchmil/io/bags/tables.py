"""Files that hold all of a data set's bags: CSV, UCI's MUSK layout, MATLAB and Weka's ARFF."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchmil.core.bags import Bags
from torchmil.core.errors import MAX_BAG_TEXT_BYTES, MAX_BAG_VALUES, InputError, one_line
from torchmil.io.labels.cells import is_missing, missing_cells
from torchmil.io.tables import clean, decode_text, delimited_rows, header_key, read_bytes

# Bag files with one row per instance: CSV, UCI's MUSK layout, and MATLAB.

Labelled = tuple[Bags, np.ndarray | None, list[str]]

_POSITIVE = {"1", "yes", "true", "pos", "positive", "musk", "active"}
_NEGATIVE = {"0", "-1", "no", "false", "neg", "negative", "non-musk", "inactive"}


def parse_numbers(cells: Sequence[str], where: str) -> np.ndarray:
    """Finite float64 numbers, or an error that names the cell."""
    try:
        values = np.array(cells, dtype=np.float64)
        if np.isfinite(values).all():
            return values
    except ValueError:
        pass
    cell = next((cell.strip() for cell in cells if not math.isfinite(_number(cell))), "")
    if is_missing(cell):
        raise InputError(f"{where}: has a missing value ({cell!r}); fill it in or drop the instance")
    raise InputError(f"{where}: {cell[:40]!r} is not a finite number")


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _class_name(cell: str) -> str:
    """1, 1.0, +1 and MUSK's ``1.`` are one class."""
    return f"{int(_number(cell))}" if _number(cell).is_integer() else cell.strip()


def pack(parts: Sequence[np.ndarray], names: Sequence[str], path: Path) -> Bags:
    """Bags in float32, unless that would blur a column: one far from zero for its spread, or out of range."""
    if not parts:
        raise InputError(f"{path}: the file holds no bags")
    try:
        bags = Bags(parts, names=names)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    x = bags.instances.double()
    if not x.isfinite().all():
        bag = int(bags.bag_index[~x.isfinite().all(1)][0])
        raise InputError(f"{path}: {bags.label(bag)} has a missing or infinite value")
    spread, error_made = x.amax(0) - x.amin(0), (x.float() - x).abs().amax(0)
    blurred = ~error_made.isfinite() | ((spread > 0) & (error_made > 1e-5 * spread))
    return bags.to(torch.float64 if blurred.any() else torch.float32)


def class_targets(
    labels: Sequence[str], name: str, declared: Sequence[str] = ()
) -> tuple[np.ndarray | None, list[str]]:
    """One class per bag as a matrix: one column for two classes, else one per class."""
    labels = [_class_name(label) for label in labels]
    missing = missing_cells(labels).difference(declared)
    known = np.array([label not in missing for label in labels])
    if not known.any():
        return None, []
    found = {label for label, sure in zip(labels, known) if sure}
    by_value = sorted(found, key=lambda c: (math.isnan(_number(c)), np.nan_to_num(_number(c)), c))
    classes = list(dict.fromkeys(map(_class_name, declared))) or by_value
    words = [label.casefold() for label in classes]
    if set(words) <= _POSITIVE | _NEGATIVE and len(set(words) & _NEGATIVE) <= 1:
        matrix, terms = np.array([[label.casefold() in _POSITIVE] for label in labels]), [name]
    else:
        terms = classes
        if len(classes) == 2:
            terms = classes[:1] if words[1] in _NEGATIVE else classes[1:]
        if len(labels) * len(terms) > MAX_BAG_VALUES // 16:
            raise InputError(f"{len(terms):,} different labels are too many to be classes")
        matrix = np.array(labels)[:, None] == np.array(terms)
    return np.where(known[:, None], matrix, np.nan).astype(np.float32), terms


def _group(
    x: np.ndarray, owners: Sequence[str], labels: Sequence[str] | None, name: str, path: Path
) -> Labelled:
    """Gather instances by bag. 0/1 labels that differ within a bag are the instances': any 1 decides."""
    rows: dict[str, list[int]] = {}
    for row, owner in enumerate(owners):
        rows.setdefault(owner, []).append(row)
    bags = pack([x[index] for index in rows.values()], list(rows), path)
    if labels is None:
        return bags, None, []
    found = set(map(_class_name, labels))
    missing = missing_cells(found)
    binary = {label.casefold() for label in found - missing} <= _POSITIVE | _NEGATIVE
    per_bag = []
    for owner, index in rows.items():
        seen = sorted({_class_name(labels[row]) for row in index} - missing) or ["?"]
        if len(seen) > 1 and not binary:
            raise InputError(f"{path}: bag {owner!r} has both the labels {seen[0]!r} and {seen[1]!r}")
        per_bag.append(max(seen, key=lambda label: label.casefold() in _POSITIVE))
    return bags, *class_targets(per_bag, name)


def read_instance_table(path: Path) -> Labelled:
    """``label,bag,features...`` with or without a header, or MUSK's ``bag,instance,features...,label``."""
    rows = [
        (line, [clean(cell) for cell in cells[:2]] + cells[2:])
        for line, cells in delimited_rows(decode_text(read_bytes(path, MAX_BAG_TEXT_BYTES), path), path)
        if any(cell.strip() for cell in cells)
    ]
    while rows and sum(bool(cell.strip()) for cell in rows[0][1]) < 2:  # a title
        del rows[0]
    if not rows:
        raise InputError(f"{path}: the file holds no bags")
    first, width = rows[0][1], len(rows[0][1])
    if all(len(cells) > 3 and not cells[-1].strip() for _, cells in rows):  # a delimiter ends every line
        rows, width = [(line, cells[:-1]) for line, cells in rows], width - 1
    keys = [header_key(cell) for cell in first[:width]]
    bag = next((i for i, key in enumerate(keys) if key in ("bag", "bagid", "bagname", "moleculename")), None)
    label = next(
        (i for i, key in enumerate(keys) if key in ("label", "class", "baglabel", "y", "target")), None
    )
    if bag is None and {"image", "terms"} <= set(keys):
        raise InputError(f"{path}: a table of labels, where images or bags were expected")
    name, skipped = "positive", []
    if bag is not None or (
        width > 2 and all(math.isnan(_number(cell)) and cell != "?" for cell in first[2:width])
    ):
        del rows[0]
        if bag is None:
            if label not in (None, 0):
                raise InputError(f"{path}: the header names no 'bag' column")
            label, bag = 0, 1
        skipped = [
            i
            for i, key in enumerate(keys)
            if key in ("", "index", "instance", "instanceid", "conformationname")
        ]
    elif path.suffix.lower() == ".data" or (
        first[width - 1].strip().endswith(".") and math.isnan(_number(first[0]))
    ):
        bag, label, skipped = 0, width - 1, [1]
    else:
        label, bag = 0, 1
    features = [i for i in range(width) if i not in (bag, label, *skipped)]
    if not features or not rows:
        raise InputError(f"{path}: expected rows of a label, a bag and at least one feature")
    instances = []
    for line, cells in rows:
        if len(cells) != width:
            raise InputError(f"{path}, line {line}: {len(cells)} values, where the first row has {width}")
        if not cells[bag].strip():
            raise InputError(f"{path}, line {line}: the bag's name is missing")
        instances.append(parse_numbers([cells[i] for i in features], f"{path}, line {line}"))
    labels = None if label is None else [cells[label] for _, cells in rows]
    return _group(np.stack(instances), [cells[bag].strip() for _, cells in rows], labels, name, path)


def read_matlab(path: Path) -> Labelled:
    """Andrews' ``features``, ``labels`` and ``bag_ids``, or COREL's cells ``D`` and classes ``L``."""
    from scipy.io import loadmat, whosmat

    def flat(values: Any) -> list[str]:
        return [_class_name(str(np.ravel(value)[0])) for value in dense(values).ravel()]

    def dense(values: Any) -> np.ndarray:
        return values.toarray() if hasattr(values, "toarray") else values

    try:
        shapes = {name: shape for name, shape, _ in whosmat(path)}
        if any(math.prod(shape) > MAX_BAG_VALUES for shape in shapes.values()):
            raise InputError(f"{path}: a matrix is over the limit of {MAX_BAG_VALUES:,} values")
        content = loadmat(path, variable_names=["features", "labels", "bag_ids", "D", "L"])
        if "features" in content and "bag_ids" in content:
            x, owners = dense(content["features"]).astype(np.float64), flat(content["bag_ids"])
            labels = flat(content["labels"]) if "labels" in content else None
            if len(owners) != len(x) or (labels is not None and len(labels) != len(x)):
                raise InputError(f"{path}: features, labels and bag_ids must have one entry per instance")
            return _group(x, owners, labels, "positive", path)
        if "D" in content:
            parts = [dense(cell).T.astype(np.float64) for cell in content["D"].ravel()]
            bags = pack(parts, [str(i) for i in range(len(parts))], path)
            if "L" not in content:
                return bags, None, []
            if len(classes := flat(content["L"])) != len(bags):
                raise InputError(f"{path}: L has {len(classes)} labels for {len(bags)} bags")
            return bags, *class_targets(classes, "positive")
    except InputError:
        raise
    except NotImplementedError as error:
        raise InputError(f"{path}: a MATLAB 7.3 file; save it again with the option -v7") from error
    except Exception as error:
        raise InputError(f"{path}: not a readable MATLAB file: {one_line(error)}") from error
    raise InputError(
        f"{path}: expected the variables features and bag_ids, or D; found {', '.join(shapes) or 'none'}"
    )


# Weka's relational ARFF: a name, a quoted bag of instances, and one or more labels per row.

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
