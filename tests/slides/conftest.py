"""A few small composed slides, and a model of them."""

import numpy as np
import pytest

from torchmil import Annotator, Tiling
from torchmil.demo import compose_slide, paint_tissue, write_pyramid


@pytest.fixture(scope="session")
def pieces():
    rng = np.random.default_rng(0)
    return [[paint_tissue(crowded, rng, 128) for _ in range(4)] for crowded in (False, True)]


@pytest.fixture(scope="session")
def fields(pieces):
    """Images of 64 x 64 pixels at 0.5 microns, and their terms."""
    corners = [(0, 0), (0, 64), (64, 0), (64, 64)]
    images = [piece[y : y + 64, x : x + 64] for kind in pieces for piece in kind for x, y in corners]
    return images, [["stroma"]] * 16 + [["lesion"]] * 16


@pytest.fixture(scope="session")
def cohort(tmp_path_factory, pieces):
    """train/, labels.csv, and new/ with 0.tif (clear) and 1.tif (a lesion, at 0.25). Not to be changed."""
    root, rng = tmp_path_factory.mktemp("cohort"), np.random.default_rng(1)
    for split, count in (("train", 10), ("new", 2)):
        (root / split).mkdir()
        for i in range(count):
            pixels, mask = compose_slide(pieces[0], pieces[1] * (i % 2), (768, 576), rng)
            write_pyramid(root / split / f"{i}.tif", pixels, 0.5, enlarge=2 if i in (1, 2) else 1)
    np.save(root / "truth.npy", mask)
    (root / "labels.csv").write_text(
        "image,terms\n" + "".join(f"{i},{'lesion' * (i % 2)}\n" for i in range(10))
    )
    return root


@pytest.fixture(scope="session")
def slide_model(cohort, device):
    model = Annotator(features="color_moments", tiling=Tiling(1.0, 32), device=device)
    model.fit(cohort / "train", cohort / "labels.csv").save(cohort / "model.safetensors")
    return cohort / "model.safetensors"
