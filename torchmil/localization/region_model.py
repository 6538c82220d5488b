"""What a model knows about regions beyond its learner: which are familiar, and which term each shows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import Bags, BagStore, bag_spans
from torchmil.features.glass import GLASS_WEIGHT
from torchmil.functional.segments import bag_max, bag_sum, spread
from torchmil.kernels.tiles import squared_distance
from torchmil.learners.core.base import Learner
from torchmil.learners.core.scaling import area_means, area_shares
from torchmil.localization.self_training import train_head
from torchmil.runtime import full_precision, upload

_MOST_REGIONS = 24_000  # that it is fitted on, or takes at once
_KNOWN = 512  # regions kept to tell the familiar from the unfamiliar
_MARGIN = 2.0  # on the squared distance that all but 1 in 200 training regions stay within
_LEAST_FAMILIAR = 0.1  # of an image
_CONTEXT = 0.5  # of its picture's mean is taken off a region, and with it much of the stain and the light


class RegionModel(nn.Module):
    """Tells familiar regions from unfamiliar ones, and scores regions for the masks.

    Attributes:
        centre, factor: the learner's scaling of the columns.
        known, limit: a region is familiar within this squared distance of one of these training regions.
        glass_counts: whether blank training images had terms, such as "fat" or "background".
        head, bias: a softmax over the terms, and over "none" if some training images had no term.
    """

    centre: Tensor
    factor: Tensor
    known: Tensor
    limit: Tensor
    glass_counts: Tensor
    head: Tensor
    bias: Tensor
    context: Tensor

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        for name, values in state.items():
            self.register_buffer(name, values)

    @property
    def has_head(self) -> bool:
        return hasattr(self, "head")

    def scaled(self, bags: Bags) -> Bags:
        """The bags in the learner's units, on this model's device."""
        bags = bags.to(self.centre.device, torch.float32)
        return bags.with_instances((bags.instances - self.centre) * self.factor)

    def familiar(self, scaled: Bags) -> Tensor:
        """``(total, 1)`` booleans: regions that hold more than glass, and resemble some training region."""
        near = squared_distance(scaled.instances, self.known).amin(1, keepdim=True) <= self.limit
        return near if self.glass_counts else near & ~_is_glass(scaled)

    def shares(self, scaled: Bags) -> Tensor:
        """``(total, terms)``, or one more column for "none": the head's probabilities."""
        return (_in_context(scaled, self.context) @ self.head + self.bias).softmax(1)

    @full_precision
    def unfamiliar(self, bags: BagStore) -> np.ndarray:
        """``(B,)`` booleans: the bags in which next to nothing is familiar."""
        shares = []
        for span in bag_spans(bags.host_sizes, _MOST_REGIONS):
            scaled = self.scaled(bags.read_bags(span))
            shares.append(bag_sum(self.familiar(scaled) * area_shares(scaled), scaled.sizes)[:, 0])
        return (torch.cat(shares) < _LEAST_FAMILIAR).cpu().numpy()

    @full_precision
    def refine(self, bags: Bags, scores: Tensor) -> Tensor:
        """The learner's ``(total, terms)`` scores, joined with the head's, and zero on unfamiliar regions."""
        scaled = self.scaled(bags)
        scores = scores.to(self.centre.device)
        if self.has_head:
            # Between regions that score alike, the larger is the better witness.
            areas = area_shares(scaled)
            size = areas / spread(bag_max(areas, scaled.sizes), scaled.sizes, len(areas)).clamp_min(1e-12)
            scores = (scores * self.shares(scaled)[:, : scores.shape[1]]).sqrt() * size**0.05
        return scores * self.familiar(scaled)


def _factor(learner: Learner, store: BagStore) -> Tensor:
    """The learner's scaling, but keeping the bins that training never filled, which reveal new colours."""
    factor = learner.factor_.float().clone()
    for run in (store.sources[name] for name in store.shared_units):
        factor[run.start : run.stop] = factor[run.start : run.stop].amax()
    return factor


def _is_glass(bags: Bags) -> Tensor:
    areas = torch.ones_like(bags.instances[:, :1]) if bags.areas is None else bags.areas.sum(1, keepdim=True)
    return areas <= 2 * GLASS_WEIGHT


def _in_context(scaled: Bags, share: Tensor) -> Tensor:
    return scaled.instances - share * area_means(scaled)[scaled.bag_index]


@full_precision
@torch.no_grad()
def fit_region_model(
    learner: Any, store: BagStore, y: np.ndarray, groups: np.ndarray | None, extractor: Any, seed: int
) -> RegionModel | None:
    """Fit on the training bags and their labels, without any mask. None if the instances are no regions.

    Only a model that cuts on features gets a head. With other cuts, regions keep the learner's own scores.
    """
    if not isinstance(learner, Learner) or store.read_bags(slice(0, 1)).areas is None:
        return None
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(store))
    chosen = np.sort(order[bag_spans(store.host_sizes[order], _MOST_REGIONS)[0]])
    bags = store.read_bags(chosen)
    model = RegionModel({"centre": learner.centre_.float(), "factor": _factor(learner, store)})
    scaled = model.scaled(bags)
    owners = upload(np.repeat(chosen if groups is None else groups[chosen], bags.host_sizes), scaled.device)
    kept = upload(rng.permutation(len(owners))[:_KNOWN], scaled.device)
    # Measured to other images or patients only, as a new one will be.
    nearest = (
        squared_distance(scaled.instances, scaled.instances[kept])
        .masked_fill_(owners[:, None] == owners[kept], torch.inf)
        .amin(1)
    )
    limit = _MARGIN * nearest.quantile(0.995, interpolation="higher").clamp_min(1)
    labels = upload(y[chosen], scaled.device)
    blank = bag_sum((~_is_glass(scaled)).float(), scaled.sizes) == 0
    glass_counts = ((blank & (labels == 1)).sum(0) > 0.1 * (labels == 1).sum(0)).any()
    state = {"known": scaled.instances[kept], "limit": limit, "glass_counts": glass_counts}
    if extractor is not None and extractor.shares_networks:
        # Against "none", that would let the healthy part of an image borrow from the lesion beside it.
        state["context"] = _CONTEXT * (~(labels == 0).all(1).any()).float()
        scores = learner.score_instances_by_term(bags)
        state["head"], state["bias"] = train_head(
            scaled.with_instances(_in_context(scaled, state["context"])),
            labels,
            scores,
            len(extractor.features.networks) > 0,
        )
    return RegionModel(dict(model.named_buffers()) | state)
