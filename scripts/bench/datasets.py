"""The public data sets, found through TORCHMIL_DATA, and their bags, extracted once."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil import Bags, Labels, NCut
from torchmil.cli.extracting import extract_to_folder
from torchmil.core.errors import reraise
from torchmil.core.ranks import Ranks
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.stages import fingerprint
from torchmil.inputs.opening import as_inputs
from torchmil.io import find_images, read_bags, read_image, read_labels


def folder(name: str) -> Path:
    if not os.environ.get("TORCHMIL_DATA"):
        sys.exit(f"This part needs the data set {name}: set TORCHMIL_DATA (see docs/accuracy.md)")
    return Path(os.environ["TORCHMIL_DATA"]) / name


def labels(name: str, split: str) -> Labels:
    return read_labels(folder(name) / f"{split}.csv")


def photographs(count: int) -> Tensor:
    """``(count, 3, 256, 384)``, spread over COREL's categories."""
    found = [
        image for image in map(read_image, find_images(folder("corel1000"))[::5]) if image.shape[2] == 384
    ]
    return torch.stack([found[i * len(found) // count] for i in range(count)])


class Extractions:
    """Shards under ``cache``, as ``torchmil extract`` writes them. Those already there are reused."""

    def __init__(self, cache: Path, device: torch.device) -> None:
        self.cache, self.device = cache, device

    def shards(self, name: str, features: str | Sequence[str], segmenter: Any = None) -> Path:
        extractor = Extractor(segmenter or NCut(), features, 384).place(self.device, None)
        out = self.cache / f"{name}-{fingerprint(extractor)[:12]}"
        images = as_inputs(folder(name) / "images").through(extractor, None)
        extract_to_folder(images, out, Ranks(self.device), reraise)
        return out

    def splits(
        self, name: str, features: str | Sequence[str], segmenter: Any = None
    ) -> list[tuple[Bags, np.ndarray]]:
        """The bags and the label matrix of the training split, and of the test split."""
        shards = self.shards(name, features, segmenter)
        bags, inputs = read_bags(shards)[0].to(self.device), as_inputs(shards)
        terms = labels(name, "train").terms
        paired = [inputs.pair(labels(name, split)) for split in ("train", "test")]
        return [(bags[pair.positions], pair.labels.matrix_for(terms)) for pair in paired]
