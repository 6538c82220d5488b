"""Tell a slide or a feature file that is unlike anything in training, such as a photograph."""

import numpy as np
import torch
from torch import Tensor, nn

from torchmil.bags import BagStore
from torchmil.functional.shared_centres import owners_of, shared_centres
from torchmil.kernels.tiles import squared_distance
from torchmil.runtime import full_precision, spans, upload

_CENTRES = 64
_MARGIN = 2.0
_PER_BAG = 32  # instances that a bag is judged by
_MOST_BAGS = 512  # that it is fitted on, or takes at once
_FOLDS = 4


class KnownInstances(nn.Module):
    """Shared cluster centres of the training instances, and how far from them a familiar bag lies.

    Attributes:
        centre, factor: the scaling of the features.
        known: ``(centres, D)``, scaled.
        limit: on the median squared distance of a bag's instances to their nearest centres.
    """

    centre: Tensor
    factor: Tensor
    known: Tensor
    limit: Tensor

    def __init__(self, state: dict[str, Tensor]) -> None:
        super().__init__()
        for name, values in state.items():
            self.register_buffer(name, values)

    @full_precision
    def distances(self, bags: BagStore) -> Tensor:
        """``(B,)``, to be compared with the limit."""
        parts = []
        for span in spans(len(bags), _MOST_BAGS):
            sample = _sample(bags, np.arange(len(bags))[span], self.centre, self.factor)
            parts.append(_distances(sample, self.known))
        return torch.cat(parts)

    def unfamiliar(self, bags: BagStore) -> np.ndarray:
        """``(B,)`` booleans."""
        return (self.distances(bags) > self.limit).cpu().numpy()


@full_precision
@torch.no_grad()
def fit_known_instances(
    bags: BagStore, centre: Tensor, factor: Tensor, groups: np.ndarray | None, seed: int
) -> KnownInstances | None:
    """The limit comes from bags that the centres have not seen. None if there are too few to tell."""
    chosen = np.sort(np.random.default_rng(seed).permutation(len(bags))[:_MOST_BAGS])
    owners = np.unique(owners_of(chosen, groups), return_inverse=True)[1]
    if owners.max() + 1 < _FOLDS:
        return None
    sample = _sample(bags, chosen, centre, factor)
    held_out = []
    for fold in range(_FOLDS):
        others = np.flatnonzero(owners % _FOLDS != fold)
        own = upload(np.flatnonzero(owners % _FOLDS == fold), sample.device)
        centres = _centres(sample[upload(others, sample.device)], owners[others], seed)
        held_out.append(_distances(sample[own], centres))
    limit = _MARGIN * torch.cat(held_out).quantile(0.99, interpolation="higher").clamp_min(1)
    return KnownInstances(
        {"centre": centre, "factor": factor, "known": _centres(sample, owners, seed), "limit": limit}
    )


def _sample(bags: BagStore, chosen: np.ndarray, centre: Tensor, factor: Tensor) -> Tensor:
    """``(chosen, _PER_BAG, D)`` scaled instances, spread evenly through each bag."""
    sizes = bags.host_sizes
    starts = sizes.cumsum() - sizes
    rows = starts[chosen, None] + (2 * np.arange(_PER_BAG) + 1) * sizes[chosen, None] // (2 * _PER_BAG)
    instances = bags.read_rows(rows.ravel()).to(centre.device, torch.float32)
    return ((instances - centre) * factor).unflatten(0, rows.shape)


def _centres(sample: Tensor, owners: np.ndarray, seed: int) -> Tensor:
    some = sample[:, ::4]
    return shared_centres(some.flatten(0, 1), owners.repeat(some.shape[1]), _CENTRES, seed)


def _distances(sample: Tensor, known: Tensor) -> Tensor:
    nearest = squared_distance(sample.flatten(0, 1), known).amin(1)
    return nearest.view(sample.shape[:2]).quantile(0.5, dim=1)
