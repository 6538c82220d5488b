"""Whether a backbone's tiles lose accuracy in bfloat16."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from bench import datasets
from bench.accuracy import DINO
from bench.datasets import Extractions
from bench.tables import heading, row
from torchmil import Bags, LinearProbe
from torchmil.extraction.features.backbones import Backbone, computes_in_half
from torchmil.io import read_image

_RESNET = "timm:resnet18.a1_in1k"


class _Emulated(TorchDispatchMode):
    """bfloat16 as its instructions compute it: rounded operands, sums in float32, and a rounded result.

    On a CPU that lacks them, torch's own fallback takes about forty times as long.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = any(word in func.name() for word in ("conv", "mm", "linear", "attention"))
        if not is_product or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs or {})
        found = func(*tree_map_only(Tensor, Tensor.float, args), **kwargs or {})
        return tree_map_only(Tensor, Tensor.bfloat16, found)


@torch.no_grad()
def _embedded(backbone: Backbone, tiles: Tensor, half: bool) -> Bags:
    with _Emulated() if half and not computes_in_half(tiles.device) else nullcontext():
        return Bags(torch.cat([backbone.embed(batch, half) for batch in tiles.split(16)])[:, None])


def half_precision(work: Extractions, repeats: int | None) -> None:
    """A probe on tiles' features in float32 and in bfloat16."""
    columns = ("Least cosine", "float32", "bfloat16", "Fitted in float32, used in bfloat16")
    heading("Precision of tiles' features, and ROC AUC", "Data", "Backbone", *columns)
    for name, spec in (("lung_he", _RESNET), ("skin", _RESNET), ("lung_he", DINO)):
        backbone = Backbone.fetch(spec).to(work.device)
        train, test = (datasets.labels(name, split) for split in ("train", "test"))
        paths = [path for each in (train, test) for path in each.paths_in(datasets.folder(name) / "images")]
        tiles = torch.stack(list(map(read_image, paths))).to(work.device)
        full, half = (_embedded(backbone, tiles, choice) for choice in (False, True))
        count = len(train)
        scores = [
            roc_auc_score(
                test.matrix, LinearProbe().fit(a[:count], train.matrix).predict_proba(b[count:]).cpu()
            )
            for a, b in ((full, full), (half, half), (full, half))
        ]
        cosine = F.cosine_similarity(full.instances, half.instances).min()
        row(name, spec, *(f"{value:.4f}" for value in np.array([float(cosine), *scores])))
