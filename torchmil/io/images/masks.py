"""Pixel masks, and the table that says which term each value stands for."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from torchmil.errors import InputError, one_line
from torchmil.io.images.pixels import encode
from torchmil.io.tables import header_key, read_rows

VALUES_FILE = "mask_values.csv"


def encode_mask(mask: np.ndarray, colours: Sequence[tuple[int, int, int]]) -> bytes:
    """A palette PNG in which 0 is none and column t is t + 1. Over 255 terms, it is 16-bit grey."""
    picture = Image.fromarray((mask + 1).astype(np.uint8 if len(colours) < 256 else np.uint16))
    if len(colours) < 256:
        picture.putpalette([0, 0, 0, *(channel for colour in colours for channel in colour)])
    return encode(picture, "PNG", compress_level=3)


def read_mask(path: Path) -> np.ndarray:
    """``(H, W)`` values as they are stored: grey levels or palette indices, never scaled."""
    try:
        with Image.open(path) as picture:
            values = np.asarray(picture)
    except Exception as error:
        raise InputError(f"{path}: cannot read the mask: {one_line(error)}") from error
    if values.ndim == 3 and (values[..., :3] != values[..., :1]).any():
        raise InputError(f"{path}: a mask must have one value per pixel, but this one is in colour")
    return np.atleast_3d(values)[..., 0]


def read_mask_values(path: Path) -> dict[int, str]:
    """Of `read_mask_names`, the values that are numbers."""
    values = {value: term for value, term in read_mask_names(path).items() if isinstance(value, int)}
    if not values:
        raise InputError(f"{path}: expected a whole number and a term, under 'value,term'")
    return values


def read_mask_names(path: Path) -> dict[int | str, str]:
    """A table of ``value`` and ``term``. A value is a picture's number, or an outline's class."""
    rows = [row for row in read_rows(path) if sum(map(bool, row.cells)) > 1]
    value = 0
    term = 1
    for i, (_, cells) in enumerate(rows):
        if {"value", "term"} <= set(keys := [header_key(cell) for cell in cells]):
            value = keys.index("value")
            term = keys.index("term")
            rows = rows[i + 1 :]
            break
    values: dict[int | str, str] = {}
    for line, cells in rows:
        if len(cells) <= max(value, term):
            raise InputError(f"{path}, line {line}: expected a value and a term, under 'value,term'")
        number = re.fullmatch(r"([-+]?\d+)(\.0)?", cells[value])
        key = int(number[1]) if number else cells[value]
        if values.setdefault(key, cells[term]) != cells[term]:
            raise InputError(f"{path}, line {line}: the value {key} already stands for {values[key]!r}")
    if not values:
        raise InputError(f"{path}: expected rows of a value and a term")
    return values
