"""The demo's images, masks and tables as files."""

import csv
from pathlib import Path

from PIL import Image

from torchmil.demo import TERMS, make_mosaics
from torchmil.inputs import Images, Inputs
from torchmil.io.atomic import write_bytes
from torchmil.io.images.pixels import encode
from torchmil.report.writers import text_file


def write_mosaics(out: Path, split: str, count: int, seed: int) -> Inputs:
    """As files, so that the other commands can be tried on them."""
    mosaics = make_mosaics(count, unseen=split == "test", seed=seed)
    names = [f"{split}_{i:03}.jpg" for i in range(count)]
    for name, image, mask in zip(names, mosaics.images, mosaics.masks):
        write_bytes(out / split / name, encode(Image.fromarray(image), "JPEG", quality=92))
        if split == "test":
            write_bytes(
                (out / "masks" / name).with_suffix(".png"),
                encode(Image.fromarray(mask.astype("uint8") + 1), "PNG"),
            )
    tables = {
        f"{split}.csv": [("image", "terms"), *zip(names, map(";".join, mosaics.terms))],
        "mask_values.csv": [("value", "term"), *enumerate(TERMS, 1)],
    }
    for name, rows in tables.items():
        with text_file(out / name) as file:
            csv.writer(file, lineterminator="\n").writerows(rows)  # type: ignore[arg-type]
    return Images([out / split / name for name in names], names, out / split)
