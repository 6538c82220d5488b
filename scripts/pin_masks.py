"""Store models of images and slides with their masks, which later releases must still draw.

python scripts/pin_masks.py tests/fixtures/release-N
"""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
from PIL import Image

import torchmil
from torchmil import Annotation, Annotator, LinearProbe, Tiling
from torchmil.cli import main
from torchmil.demo import compose_slide, paint_tissue, write_pyramid

FEATURES = "color_moments"
EXTRACT = ("extract", "slides", "--mpp", "1", "--tile", "32", "--features", FEATURES)


def annotations() -> Iterator[tuple[str, Annotation]]:
    """What the stored models say of the stored inputs. The record's folder must be the current one."""
    fields = torchmil.load("fields.safetensors", "cpu")
    yield "field", fields.annotate(["field.png"])[0]
    yield "swept", fields.set_params(tiling=Tiling(0.5, 64, overlap=0.25)).annotate("slides")[0]
    tiles = torchmil.load("tiles.safetensors", "cpu")
    for inputs in ("slides", "shards", "h5"):
        yield inputs, tiles.annotate(inputs)[0]


def _fit_models(scratch: Path) -> None:
    """Write a model of tiles, one of fields, and a new slide and field for them. Returns the first."""
    rng = np.random.default_rng(0)
    stroma, lesion = ([paint_tissue(crowded, rng, 128) for _ in range(4)] for crowded in (False, True))
    for i in range(10):
        pixels = compose_slide(stroma, lesion * (i % 2), (768, 576), rng).pixels
        write_pyramid(scratch / f"{i}.tif", pixels, 0.5)
    tiles = Annotator(features=FEATURES, tiling=Tiling(1.0, 32), device="cpu")
    tiles.fit(scratch, [["lesion"] * (i % 2) for i in range(10)]).save("tiles.safetensors")
    crops = [piece[y : y + 64, :64] for piece in stroma + lesion for y in (0, 32, 64)]
    mixed = [np.hstack([left[:, :32], right[:, 32:]]) for left, right in zip(crops[:12], crops[12:])]
    terms = [["stroma"]] * 12 + [["lesion"]] * 12 + [["stroma", "lesion"]] * 12
    fields = Annotator(features=FEATURES, learner=LinearProbe(), device="cpu")
    fields.fit(crops + mixed, terms).save("fields.safetensors")
    Path("slides").mkdir()
    write_pyramid("slides/new.tif", compose_slide(stroma, lesion, (448, 320), rng).pixels, 0.5)
    Image.fromarray(np.vstack([stroma[0][-32:, -64:], lesion[0][-32:, -64:]])).save("field.png")


def record(folder: Path) -> None:
    """Write the models, their inputs, bags extracted from those, and the answers."""
    with chdir(folder), TemporaryDirectory() as scratch:
        _fit_models(Path(scratch))
        # Shards and annotations keep their slide's path, which has to hold in every checkout.
        with mock.patch("os.path.abspath", os.fspath):
            for kind in ("shards", "h5"):
                main([*EXTRACT, "--format", kind, "--out", kind, "--device", "cpu"])
                Path(kind, ".lock").unlink(missing_ok=True)
            results = dict(annotations())
        answers = {}
        for name, result in results.items():
            answers[f"{name} scores"] = np.array(list(result.scores.values()))
            answers[f"{name} areas"] = np.array(list(result.areas.values()))
            answers[f"{name} mask"] = result.mask
            answers[f"{name} map"] = result.term_map("lesion")[::8, ::8]
        np.savez_compressed("answers.npz", **answers)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    record(Path(sys.argv[1]))
