"""How much each feature source should count, judged on bags and groups that were held out.

Colour often tells which patient an image comes from, and not which disease. With an equal share of the
variance, such a source drowns the one that carries over to new patients.
"""

import numpy as np
from torch import Tensor

from torchmil.learners.core.ridge import ridge
from torchmil.learners.core.scaling import ScaledBags
from torchmil.runtime import Draws, upload
from torchmil.runtime.folds import assign_folds

_MOST_BAGS = 2048
_NOISES = (3e-5, 3e-4, 3e-3, 0.03, 0.3)  # for features whose squares add up to one
_TRIALS, _MANY_GROUPS = 40, 30
_FLOOR = 0.002  # of the best source's weight


def source_weights(data: ScaledBags, y: Tensor, groups: np.ndarray | None, seed: int) -> dict[str, float]:
    """Each source's share of the variance, as a multiple of an equal share.

    A source's skill is the share of the labels' variance that a ridge regression on its bag means explains,
    held out. From that is taken what it explains by luck, when whole groups' labels are flipped at random.
    With a dozen patients that is much for a source that follows the patient, and little for any other.
    The weights stay equal unless the groups are few, or following the skills lowers the joint error.
    """
    equal = dict.fromkeys(data.sources, 1.0)
    if len(equal) < 2 or len(data) < 8:
        return equal
    kept = np.sort(np.random.default_rng(seed).permutation(len(data))[:_MOST_BAGS])
    rows, grouped = upload(kept, y.device), groups is not None and groups.max() > 0
    means, y = data.area_means()[rows].double(), y[rows]
    units = np.unique(groups[kept] if groups is not None and grouped else kept, return_inverse=True)[1]
    folds = assign_folds(y.cpu().numpy(), units, 6, seed) if grouped else None
    means, targets, owners = means - means.mean(0), (y - y.nanmean(0)).double(), upload(units, y.device)

    def errors(features: Tensor, signs: Tensor | None = None) -> Tensor:
        """``(bags, trials)`` squared errors at each trial's best penalty. A trial flips some targets."""
        features = features / features.square().sum().sqrt().clamp_min(1e-12)
        trials = targets[:, None] if signs is None else targets[:, None, common] * signs[..., None]
        held_out = ridge(features, trials.flatten(1), targets.new_tensor(_NOISES), folds)[1]
        found = (held_out.unflatten(2, trials.shape[1:]) - trials).square().nansum(3)
        return found.take_along_dim(found.sum(1, keepdim=True).argmin(0, keepdim=True), 0)[0]

    def skill(features: Tensor) -> float:
        real = 1 - errors(features).sum() / targets.square().nansum()
        lucky = 1 - errors(features, signs).sum(0) / targets[:, common].square().nansum()
        return max(0.0, float(real - lucky.quantile(0.95).clamp_min(0)))

    common = targets.square().nansum(0).argsort(descending=True)[:4]
    signs = Draws(seed, y.device).normal(units.max() + 1, _TRIALS).sign().double()[owners]
    skills = np.array([skill(means[:, run]) for run in data.sources.values()])
    if not skills.any():
        return equal
    weights = np.maximum((skills / skills.max()) ** 2, _FLOOR)
    columns = upload(
        np.repeat(np.sqrt(weights), [run.stop - run.start for run in data.sources.values()]), y.device
    )
    plain, weighted = float(errors(means).sum()), float(errors(means * columns).sum())
    # With groups, luck flatters the equal weights too. Without, only a clear gain counts.
    doubtful = grouped and skills.min() < 0.2 * skills.max() and units.max() < _MANY_GROUPS
    return (
        dict(zip(equal, (weights / weights.mean()).tolist()))
        if doubtful or weighted < (1 if grouped else 0.95) * plain
        else equal
    )
