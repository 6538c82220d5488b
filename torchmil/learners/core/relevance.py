"""How much each feature source should count, judged on bags and groups that were held out.

Colour often tells which patient an image comes from, and not which disease. With an equal share of the
variance, such a source drowns the one that carries over to new patients.
"""

import numpy as np
import torch
from torch import Tensor

from torchmil.decisions.folds import assign_folds
from torchmil.learners.core.ridge import ridge
from torchmil.learners.core.scaling import ScaledBags, area_means
from torchmil.runtime import upload

_MOST_BAGS = 2048
_NOISES = (3e-5, 3e-4, 3e-3, 0.03, 0.3)  # for features whose squares add up to one
_FLOOR = 0.01  # of the best source's weight


def source_weights(data: ScaledBags, y: Tensor, groups: np.ndarray | None, seed: int) -> dict[str, float]:
    """Each source's share of the variance, as a multiple of an equal share.

    A source's skill is how much a ridge regression on its bag means lowers the held-out squared error. It is
    shrunk by its standard error over the groups, so what may be luck with a dozen patients earns nothing.
    The weights stay equal unless following the skills lowers the error of all the sources together.
    """
    equal = dict.fromkeys(data.sources, 1.0)
    if len(equal) < 2 or len(data) < 8:
        return equal
    kept = np.sort(np.random.default_rng(seed).permutation(len(data))[:_MOST_BAGS])
    rows, grouped = upload(kept, y.device), groups is not None and groups.max() > 0
    means, y = torch.cat([area_means(chunk) for chunk in data.chunks()])[rows].double(), y[rows]
    units = np.unique(groups[kept] if groups is not None and grouped else kept, return_inverse=True)[1]
    folds = assign_folds(y.cpu().numpy(), units, 6, seed) if grouped else None
    means, targets, owners = means - means.mean(0), (y - y.nanmean(0)).double(), upload(units, y.device)

    def by_unit(errors: Tensor) -> Tensor:
        return errors.new_zeros(units.max() + 1).index_add_(0, owners, errors)

    def errors(features: Tensor) -> Tensor:
        features = features / features.square().sum().sqrt().clamp_min(1e-12)
        found = (ridge(features, targets, targets.new_tensor(_NOISES), folds)[1] - targets).square().nansum(2)
        return by_unit(found[int(found.sum(1).argmin())])

    def sure_gain(before: Tensor, after: Tensor) -> float:
        return float((before - after).sum() - (before - after).std() * len(before) ** 0.5)

    chance = by_unit(targets.square().nansum(1))
    skills = np.array([max(0.0, sure_gain(chance, errors(means[:, run]))) for run in data.sources.values()])
    if not skills.any():
        return equal
    weights = np.maximum(skills / skills.max(), _FLOOR)
    columns = upload(
        np.repeat(np.sqrt(weights), [run.stop - run.start for run in data.sources.values()]), y.device
    )
    plain, weighted = errors(means), errors(means * columns)
    # Without groups nothing shows what fails on new patients, so only a clear gain counts.
    gain = (
        float((plain - weighted).sum()) if grouped else sure_gain(plain, weighted) - 0.02 * float(plain.sum())
    )
    return dict(zip(equal, (weights / weights.mean()).tolist())) if gain > 0 else equal
