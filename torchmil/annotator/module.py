"""A whole fitted model as a plain module, from pixels to confidences and maps."""

import json
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.annotator import operators
from torchmil.annotator.maps.edges import follow_edges
from torchmil.annotator.maps.mask_model import Calls
from torchmil.annotator.model import Model
from torchmil.annotator.predicting import locate
from torchmil.core.bags import Bags
from torchmil.core.devices import full_precision
from torchmil.core.errors import InputError
from torchmil.core.layouts import enlarge
from torchmil.core.padding import padded, padded_shape
from torchmil.extraction.extractor import Extractor
from torchmil.extraction.features.backbones import Backbone, EarlyMaps
from torchmil.extraction.features.region_features import SOURCES, RegionFeatures, pooled
from torchmil.extraction.segmentation import SEGMENTERS
from torchmil.extraction.views import Pictures
from torchmil.io.images.pixels import PixelScale
from torchmil.kernels.cells import resized
from torchmil.kernels.color import unit_rgb
from torchmil.kernels.regions import BANDS, Partition
from torchmil.learners.common.tracing import traced


def model_as_module(model: Model) -> nn.Module:
    """An `ImageModule`, or a `TileModule` for a model of slides."""
    model.check_fitted()
    if model.extractor_ is None:
        raise InputError("this model was fitted on bags, so it takes no pixels; use `learner_.to_module()`")
    return (ImageModule if model.extractor_.tiling is None else TileModule)(model).eval()


class TileModule(nn.Module):
    """One slide's ``(N, 3, H, W)`` tiles, and what else `Learner.to_module` takes, to what that gives."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        extractor = model.extractor_
        if extractor is None or extractor.tiling is None:
            raise InputError(
                "`tiles` needs a model that was fitted on slides with `Tiling.mpp`; leave it out"
            )
        sources = getattr(extractor.features, "sources", [None])
        if not all(isinstance(source, Backbone) for source in sources):
            raise InputError("a model takes tiles only if its `features` are backbones alone")
        if extractor.tiling.stain:
            raise InputError("this model normalises the stain, which needs the whole slide and not its tiles")
        self.backbones = nn.ModuleList(deepcopy(sources))
        self.learner = model.learner_.to_module(coords=model.learner_.uses_coords())

    def forward(self, tiles: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        vectors = [backbone.embed(tiles, half=False) for backbone in self.backbones]  # type: ignore[operator]
        return self.learner(torch.cat(vectors, 1), *others)


class Described(NamedTuple):
    """Some images and their regions. An image with fewer than R regions is padded with empty ones.

    Attributes:
        pictures: at the working size.
        extent: the height and width that all of them have without their padding.
        regions: ``(B, h, w)``.
        features, areas: ``(B, R, D)`` and ``(B, R, 3)``.
    """

    pictures: Pictures
    extent: tuple[int, int]
    regions: Tensor
    features: Tensor
    areas: Tensor


class PaddedExtractor(nn.Module):
    """Does what an `Extractor` does, with shapes that do not depend on what the images show."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        if type(extractor.features) is not RegionFeatures:
            raise InputError("a module needs `features` that are sources or networks, and not a whole stage")
        self.extractor = extractor = deepcopy(extractor)
        # These two go by the stages' exact types, which torch.export may hide behind proxies.
        self.shares_networks = extractor.shares_networks
        self.pads = extractor.pads
        self.early_maps = EarlyMaps(extractor.features)
        built_in = [name for name in extractor.feature_names if name in SOURCES] or ["size"]
        self.sources = "+".join(built_in)
        blank = torch.zeros(1, 3, 8, 8, dtype=torch.uint8, device="cpu")
        runs = RegionFeatures(built_in)(blank, blank[:, 0]).sources
        self.widths = [len(run) for run in runs.values()]
        self.built_in = built_in
        cut = SEGMENTERS.describe(extractor.segmenter)
        self.segmenter = None if "own" in cut else json.dumps(cut | {"revision": extractor.cut_revision})

    def forward(self, images: Tensor) -> Described:
        extractor = self.extractor
        pixels = self._at_working_size(operators.as_pixels(images))
        extent = int(pixels.shape[2]), int(pixels.shape[3])
        frame = padded_shape(extent) if self.pads else extent
        pixels = padded(pixels, frame)
        seen = operators.normalize_stain(pixels, extractor.stain_reference) if extractor.stain else pixels
        rgb = unit_rgb(seen)
        if images.requires_grad:  # gradients pass the rounding as if it were not there
            rgb = rgb + padded(resized(images - images.detach(), *extent), frame)
        with self.early_maps(*rgb.shape[2:]) as early:
            last = extractor.features.network_maps(rgb)
        shared = last if self.shares_networks else {}
        regions, built_in, areas = self._cut(seen, extent, [each.detach() for each in shared.values()])
        columns = dict(zip(self.built_in, built_in.split(self.widths, 2)))
        extents = operators.extents_of(regions, extent)
        partition = Partition(regions, areas.shape[1], extents)
        columns.update({name: pooled(each, partition)[:, :-1] for name, each in last.items()})
        features = torch.cat([columns[name] for name in extractor.feature_names], 2)
        # An Annotator keeps the maps in 16 bits.
        maps = {name: each.bfloat16() for name, each in {**shared, **early}.items()} if shared else {}
        return Described(Pictures(pixels, extents, maps), extent, regions, features, areas)

    def _at_working_size(self, pixels: Tensor) -> Tensor:
        shape = int(pixels.shape[2]), int(pixels.shape[3])
        settings = self.extractor.size, self.extractor.adapts_shapes
        working = PixelScale().working_shape(shape, None, *settings)
        return pixels if working == shape else operators.resize(pixels, *settings, *working)

    def _cut(
        self, pixels: Tensor, extent: tuple[int, int], maps: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.segmenter is None:
            regions = self.extractor.cut(pixels, *maps[:1])
            return regions, *operators.describe(pixels, regions, extent, self.sources, int(regions.max()) + 1)
        cells = maps[0] if maps else None
        count = self.extractor.segmenter.regions
        return operators.cut(
            pixels, cells, list(extent), self.segmenter, self.sources, count, sum(self.widths)
        )


class Judged(NamedTuple):
    """What a model says of some images by their regions.

    Attributes:
        confidences: the learner's ``(B, terms)``.
        is_unfamiliar: ``(B, 1)`` booleans.
        by_region: ``(B, R, terms + 1)`` for a `MaskModel`, or without one ``(B, R, terms)`` scores.
    """

    confidences: Tensor
    is_unfamiliar: Tensor
    by_region: Tensor


class PaddedLearner(nn.Module):
    """A model's learner, its test of what is unfamiliar, and its model of regions, as one graph."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        learner = model.learner_
        if learner.n_covariates:
            raise InputError("this model needs covariates beside the pixels; use `learner_.to_module()`")

        def judge(instances: Tensor, sizes: Tensor, areas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            bags = Bags.unchecked(instances, sizes[:, 0], None, areas)
            per_term, scores = learner.predict_terms_and_instances(bags)
            confidences = model.kind.link(learner.fuse(per_term, per_term[:, :0].double()))
            scores, prior = locate(model, bags, bags, learner.shown(scores))
            known = model.known_instances_
            is_unfamiliar = sizes < 0 if known is None else known.are_unfamiliar(bags)[:, None]
            return confidences, is_unfamiliar, scores if prior is None else prior

        like = learner.thresholds_
        examples = (
            like.new_ones(35, learner.n_features_in_),
            like.new_full((5, 1), 7).long(),
            like.new_ones(35, BANDS),
        )
        self.graph = traced(judge, nn.ModuleList(model.weighted_parts.values()), examples)

    @full_precision
    def forward(self, features: Tensor, areas: Tensor) -> Judged:
        """From those of `Described`. The empty regions go into one further bag, whose answer is dropped."""
        is_present = areas.sum(2) > 0
        is_empty = F.pad(~is_present.flatten(), (0, 1), value=True)  # one more, so that the bag has a row
        order = is_empty.long().argsort(stable=True)
        rows = order.masked_fill(is_empty[order], 0)
        sizes = torch.cat([is_present.sum(1), is_empty.sum(0, keepdim=True)])
        confidences, is_unfamiliar, by_row = self.graph(
            features.flatten(0, 1)[rows], sizes[:, None], areas.flatten(0, 1)[rows]
        )
        by_region = by_row[order.argsort()[:-1].view_as(is_present)]
        return Judged(confidences[:-1], is_unfamiliar[:-1], by_region)


class ImageModule(nn.Module):
    """``(B, 3, H, W)`` images to their confidences and maps. See `Annotator.to_module`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        assert model.extractor_ is not None
        self.task = model.kind
        self.extractor = PaddedExtractor(model.extractor_)
        self.learner = PaddedLearner(model)
        self.vote = deepcopy(model.vote_)
        self.masks = deepcopy(model.mask_model_)
        self.decision = model.decision().to(model.learner_.thresholds_.device)
        self.grades = None if self.task.grades is None else deepcopy(model.learner_.scale_)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        described = self.extractor(images)
        confidences, is_unfamiliar, by_region = self.learner(described.features, described.areas)
        logits = None
        if self.vote is not None:
            votes, logits = self.vote.of_pictures(described.pictures, self.masks)
            confidences = self.vote(self.task, confidences, votes)
        calls = Calls(confidences, self.decision(confidences))
        maps = self._maps(images, described, by_region, calls, logits) * calls.called[..., None, None]
        if self.grades is not None:
            confidences = self.grades.probabilities(confidences).float()
        return (
            confidences.masked_fill(is_unfamiliar, torch.nan),
            maps.masked_fill(is_unfamiliar[..., None, None], torch.nan),
        )

    @full_precision
    def _maps(
        self, images: Tensor, described: Described, by_region: Tensor, calls: Calls, logits: Tensor | None
    ) -> Tensor:
        """Every term's map at the images' own size, as an `ImageMap` has it."""
        height, width = images.shape[2:]
        rows, columns = described.extent
        if self.masks is None:
            regions = enlarge(described.regions[:, :rows, :columns], height, width).flatten(1)[:, None]
            return by_region.mT.gather(2, regions.expand(-1, by_region.shape[2], -1)).unflatten(
                2, (height, width)
            )
        scores = self.masks(described.regions, by_region, described.pictures, calls, logits)
        pixels = described.pictures.pixels
        sharpest = operators.as_pixels(images) if rows < height else pixels[..., :rows, :columns]
        covered = rows / pixels.shape[2], columns / pixels.shape[3]
        return follow_edges(resized(sharpest.float(), height, width), scores[:, :-1], covered)
