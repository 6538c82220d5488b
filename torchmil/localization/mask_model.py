"""The part of a model that gives each cell of a picture a term or none."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.bags.layouts import enlarge
from torchmil.localization.head.backbone_maps import MapProjection
from torchmil.localization.head.network import CELL, MULTIPLE, MaskNetwork
from torchmil.localization.instance_classifier import InstanceClassifier
from torchmil.localization.region_model import RegionModel
from torchmil.runtime import full_precision

_LEAST = 1e-4
_LEAST_NONE = 0.05  # the instances seldom know of glass, so they may not rule it out
_GLASS_IS_NONE = 0.6  # a region of glass may be a lumen, which only the head can tell


@dataclass(frozen=True)
class MaskSettings:
    """What a model file says of a `MaskModel`, beside its weights.

    Attributes:
        scale: the head sees an image at this multiple of its working size. Tiles have one size for it.
        width: of the head's hidden layers, or 0 if there is no head.
        weight: how much the head counts, from 0 to 1.
        prior_power: how much the classifier counts beside it.
        glass_is_none: whether the head was taught that bare glass has no term.
    """

    scale: float = 1.0
    width: int = 0
    weight: float = 0.0
    prior_power: float = 0.4
    glass_is_none: bool = False

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of the head's cells over an image of that working size."""
        rows, columns = (max(1, round(side * self.scale / MULTIPLE)) for side in (height, width))
        return rows * MULTIPLE // CELL, columns * MULTIPLE // CELL


class MaskModel(nn.Module):
    """A classifier of regions or tiles, whose answer is the prior, and a dense head if one was trained.

    Both give K columns: the terms, and then none.
    """

    def __init__(
        self, settings: MaskSettings, classifier: InstanceClassifier, projection: MapProjection | None = None
    ) -> None:
        super().__init__()
        self.settings = settings
        self.classifier = classifier
        self.projection = projection
        self.network = None
        if settings.width:
            channels = 0 if projection is None else projection.axes.shape[1]
            self.network = MaskNetwork(len(classifier.bias), channels, settings.width).float()

    @classmethod
    def restore(cls, settings: MaskSettings, state: dict[str, Tensor]) -> "MaskModel":
        """From a ``state_dict``."""
        names = ("centre", "factor", "context", "weight", "bias")
        classifier = InstanceClassifier({name: state[f"classifier.{name}"] for name in names})
        projection = None
        if "projection.axes" in state:
            projection = MapProjection(state["projection.centre"], state["projection.axes"])
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            model = cls(settings, classifier, projection)
        model.load_state_dict(state)
        return model.requires_grad_(False).eval()

    @property
    def device(self) -> torch.device:
        return self.classifier.bias.device

    @full_precision
    def prior(self, bags: Bags, regions: RegionModel | None) -> Tensor:
        """``(total, K)``: the classifier's probabilities, but none for glass and for strange regions."""
        shares = self.classifier(bags)
        if regions is None:
            return shares
        scaled = regions.scaled(bags)
        doubt = torch.maximum(regions.strange(scaled).float(), _GLASS_IS_NONE * regions.bare(scaled).float())
        return shares * (1 - doubt) + F.pad(doubt, (shares.shape[1] - 1, 0))

    def maps(self, cells: Mapping[str, Tensor] | None, grid: tuple[int, int]) -> Tensor:
        """A picture's backbone maps as the head takes them. Without a backbone, they have no channels."""
        if self.projection is None:
            return torch.empty(0, *grid, device=self.device, dtype=torch.float32)
        return self.projection(cells, grid)

    def logits(self, pixels: Tensor, maps: Tensor) -> Tensor:
        """The head's ``(K, h, w)`` logits for one picture's ``(3, H, W)`` uint8 pixels and its `maps`."""
        assert self.network is not None
        return self.network(pixels[None].to(self.device, torch.float32) / 255, maps[None])[0]

    def join(self, prior: Tensor, logits: Tensor) -> Tensor:
        """``(K, h, w)`` probabilities on the prior's grid: the product of a power of it and of the head's."""
        floored = torch.cat([prior[:-1].clamp_min(_LEAST), prior[-1:].clamp_min(_LEAST_NONE)])
        evidence = self.settings.weight * resized(logits, *prior.shape[1:])
        return (evidence + self.settings.prior_power * floored.log()).softmax(0)


def resized(planes: Tensor, height: int, width: int) -> Tensor:
    """``(C, H, W)`` pixels or scores at another size."""
    shrinks = height < planes.shape[1] or width < planes.shape[2]
    return F.interpolate(planes[None], (height, width), mode="bilinear", antialias=shrinks)[0]


def paint(values: Tensor, ids: Tensor, grid: tuple[int, int]) -> Tensor:
    """The ``(regions, K)`` values of an image's regions, as ``(K, *grid)`` means over the cells."""
    fine = enlarge(ids, 2 * grid[0], 2 * grid[1]).to(values.device, torch.int64)
    corners = F.pixel_unshuffle(fine[None], 2).flatten(1).T
    return F.embedding_bag(corners, values, mode="mean").T.unflatten(1, grid)
