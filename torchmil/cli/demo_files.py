"""The demo's images, slides, masks and tables as files, so that the other commands can be tried on them."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from torchmil.demo import TERMS, make_mosaics, make_slides
from torchmil.inputs.images import Images
from torchmil.io.files import check_own, write_own, writing_own
from torchmil.io.images.pixels import encode
from torchmil.report.outputs import text_file


def write_mosaics(out: Path, split: str, count: int, seed: int) -> Images:
    mosaics = make_mosaics(count, unseen=split == "test", seed=seed)
    paths = [out / split / f"{split}_{i:03}.jpg" for i in range(count)]
    masks = [out / "masks" / f"{path.stem}.png" for path in paths if split == "test"]
    check_own([*paths, *masks])
    for path, image in zip(paths, mosaics.images):
        write_own(path, encode(Image.fromarray(image), "JPEG", quality=92))
    for path, mask in zip(masks, mosaics.masks):
        write_own(path, encode(Image.fromarray(mask.astype("uint8") + 1), "PNG"))
    _write_table(out / "mask_values.csv", [("value", "term"), *enumerate(TERMS, 1)])
    return _with_table(out / split, paths, mosaics.terms)


def write_slides(out: Path, split: str, count: int, seed: int) -> Images:
    return _with_table(out / split, *make_slides(out / split, count, unseen=split == "test", seed=seed))


def _with_table(folder: Path, paths: list[Path], terms: list[list[str]]) -> Images:
    names = [path.name for path in paths]
    _write_table(folder.with_suffix(".csv"), [("image", "terms"), *zip(names, map(";".join, terms))])
    return Images(paths, names, folder)


def _write_table(path: Path, rows: Iterable[Any]) -> None:
    with writing_own(path), text_file(path) as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
