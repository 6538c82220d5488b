"""Which regions are familiar to a model, and which are bare glass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import Bags, BagStore, bag_spans
from torchmil.bags.segments import bag_max, bag_sum, spread
from torchmil.features.glass import GLASS_WEIGHT
from torchmil.functional.shared_centres import owners_of, shared_centres
from torchmil.kernels.tiles import squared_distance
from torchmil.learners.core.base import Learner
from torchmil.learners.core.scaling import area_shares
from torchmil.runtime import full_precision, upload

_MOST_REGIONS = 24_000  # that it is fitted on, or takes at once
_KNOWN = 256  # cluster centres that tell the familiar from the unfamiliar
_CLUSTERED = 4096  # regions that those are found among
_MARGIN = 2.0  # on the squared distance that a share of the training regions stay within
_SHARES = {"limit": 0.995, "image_limit": 0.95}
_LEAST_FAMILIAR = 0.1  # of an image


class RegionModel(nn.Module):
    """Tells familiar regions from unfamiliar ones.

    Attributes:
        centre, factor: the learner's scaling of the columns.
        known, limit: a region is familiar within this squared distance of one of these cluster centres.
        image_limit: a familiar image has a tenth within this one, which a few odd regions do not widen.
        glass_counts: whether blank training images had terms, such as "fat" or "background".
    """

    centre: Tensor
    factor: Tensor
    known: Tensor
    limit: Tensor
    image_limit: Tensor
    glass_counts: Tensor

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        for name, values in state.items():
            self.register_buffer(name, values)

    def scaled(self, bags: Bags) -> Bags:
        """The bags in the learner's units, on this model's device."""
        bags = bags.to(self.centre.device, torch.float32)
        return bags.with_instances((bags.instances - self.centre) * self.factor)

    def familiar(self, scaled: Bags) -> Tensor:
        """``(total, 1)`` booleans: regions that hold more than glass, and resemble some training region."""
        return ~(self.strange(scaled) | self.bare(scaled))

    def strange(self, scaled: Bags) -> Tensor:
        """``(total, 1)`` booleans: regions that resemble no training region."""
        return self._distances(scaled) > self.limit

    def _distances(self, scaled: Bags) -> Tensor:
        return squared_distance(scaled.instances, self.known).amin(1, keepdim=True)

    def bare(self, bags: Bags) -> Tensor:
        """``(total, 1)`` booleans: regions of glass, unless glass has a term."""
        return is_glass(bags) & ~self.glass_counts

    @full_precision
    def unfamiliar(self, bags: BagStore) -> np.ndarray:
        """``(B,)`` booleans: the bags in which next to nothing is familiar."""
        shares = []
        for span in bag_spans(bags.host_sizes, _MOST_REGIONS):
            scaled = self.scaled(bags.read_bags(span))
            usual = (self._distances(scaled) <= self.image_limit) & ~self.bare(scaled)
            shares.append(bag_sum(usual * area_shares(scaled), scaled.sizes)[:, 0])
        return (torch.cat(shares) < _LEAST_FAMILIAR).cpu().numpy()

    @full_precision
    def refine(self, bags: Bags, scores: Tensor, shares: Tensor | None) -> Tensor:
        """The learner's ``(total, terms)`` scores, joined with a classifier's; zero on unfamiliar regions."""
        scaled = self.scaled(bags)
        scores = scores.to(self.centre.device)
        if shares is not None:
            # Between regions that score alike, the larger is the better witness.
            areas = area_shares(scaled)
            size = areas / spread(bag_max(areas, scaled.sizes), scaled.sizes, len(areas)).clamp_min(1e-12)
            scores = (scores * shares[:, : scores.shape[1]]).sqrt() * size**0.05
        return scores * self.familiar(scaled)


def learner_factor(learner: Learner, store: BagStore) -> Tensor:
    """The learner's scaling, but keeping the bins that training never filled, which reveal new colours."""
    factor = learner.factor_.float().clone()
    for run in (store.sources[name] for name in store.shared_units):
        factor[run.start : run.stop] = factor[run.start : run.stop].amax()
    return factor


def is_glass(bags: Bags) -> Tensor:
    """``(total, 1)`` booleans: the regions that are mostly glass."""
    areas = torch.ones_like(bags.instances[:, :1]) if bags.areas is None else bags.areas.sum(1, keepdim=True)
    return areas <= 2 * GLASS_WEIGHT


@full_precision
@torch.no_grad()
def fit_region_model(
    learner: Any, store: BagStore, y: np.ndarray, groups: np.ndarray | None, seed: int
) -> RegionModel | None:
    """Fit on the training bags and their labels. None if the instances are no regions."""
    if not isinstance(learner, Learner) or store.read_bags(slice(0, 1)).areas is None:
        return None
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(store))
    chosen = np.sort(order[bag_spans(store.host_sizes[order], _MOST_REGIONS)[0]])
    bags = store.read_bags(chosen)
    model = RegionModel({"centre": learner.centre_.float(), "factor": learner_factor(learner, store)})
    scaled = model.scaled(bags)
    owners = np.unique(owners_of(chosen, groups), return_inverse=True)[1].repeat(bags.host_sizes)

    def centres(rows: np.ndarray) -> Tensor:
        rows = rng.permutation(rows)[:_CLUSTERED]
        return shared_centres(scaled.instances[upload(rows, scaled.device)], owners[rows], _KNOWN, seed)

    # Measured to other images or patients only, as a new one will be.
    sides = rng.permutation(owners.max() + 1)[owners] % 2
    halves = [np.flatnonzero(sides == side) for side in (0, 1)]
    nearest = [
        squared_distance(scaled.instances[upload(own, scaled.device)], centres(others)).amin(1)
        for own, others in (halves, halves[::-1])
        if len(others)
    ]
    limits = {name: _limit(torch.cat(nearest), share) for name, share in _SHARES.items()}
    labels = upload(y[chosen], scaled.device)
    blank = bag_sum((~is_glass(scaled)).float(), scaled.sizes) == 0
    glass_counts = ((blank & (labels == 1)).sum(0) > 0.1 * (labels == 1).sum(0)).any()
    state = {"known": centres(np.arange(len(owners))), "glass_counts": glass_counts}
    return RegionModel(dict(model.named_buffers()) | limits | state)


def _limit(distances: Tensor, share: float) -> Tensor:
    """Well beyond a share of the distances. A model of one image has none, and knows no limit."""
    if not len(distances):
        return distances.new_full((), torch.inf)
    return _MARGIN * distances.quantile(share, interpolation="higher").clamp_min(1)
