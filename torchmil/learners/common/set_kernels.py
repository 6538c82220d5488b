"""Distances between whole bags, for the set kernel: exact for small bags, and through summaries for large.

Both rest on the instance kernel k = exp(-d^2). Scaled instances have a mean squared distance of 2.
"""

import warnings
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.core.bags import Bags, bag_max, bag_mean, bag_sum, spread
from torchmil.core.memory import chunk_budget
from torchmil.functional import centred_squared_distance
from torchmil.kernels.distances import FADED, bag_distances, lift_block, plan_blocks, squared_distance

_SCENE_AXES = 384
_SOFTNESS = 0.05  # of the assignment to landmarks, in squared distance


def likeness_(squared: Tensor) -> Tensor:
    """k, in the place of the squared distances."""
    return squared.clamp_(0.0, FADED).neg_().exp_()


def self_likeness(bags: Bags, memory_budget: int | None) -> Tensor:
    """``(B,)``: the mean of k over the pairs within each bag."""
    if torch.compiler.is_compiling():
        owner = bags.bag_index
        pairs = likeness_(squared_distance(bags.instances, bags.instances)) * (owner[:, None] == owner)
        return bag_sum(pairs.sum(1), bags.sizes) / bags.sizes.square()
    origin = bags.instances.new_zeros(bags.width)
    totals = bags.instances.new_zeros(len(bags))
    for block in plan_blocks(bags, int((chunk_budget(memory_budget, bags.device) / 16) ** 0.5)):
        lefts, rights = (lift_block(bags.instances, block, origin, right=side) for side in (False, True))
        for (left, rows), (right, columns) in product(zip(lefts, block.real), zip(rights, block.real)):
            pairs = likeness_(left @ right.permute(1, 2, 0)) * rows[:, :, None] * columns[:, None]
            totals.index_add_(0, block.members, pairs.sum((1, 2)))
    return totals / bags.sizes.square()


def exact_distances(a: Bags, b: Bags, b_likeness: Tensor, memory_budget: int | None) -> Tensor:
    """``(2, A, B)``: the squared distance between the bags' mean embeddings under k (MMD), and AHD."""
    hausdorff, cross = bag_distances(a, b, True, memory_budget)
    own = b_likeness if a is b else self_likeness(a, memory_budget)
    return torch.stack([(own[:, None] + b_likeness - 2 * cross).clamp_min(0), hausdorff])


def landmark_whitening(landmarks: Tensor) -> Tensor:
    """The matrix that turns k(x, landmarks) into Nystrom features, whose products approximate k."""
    values, vectors = torch.linalg.eigh(likeness_(squared_distance(landmarks, landmarks)).double())
    return (vectors * values.clamp_min(1e-3).rsqrt()).float()


def cosines(x: Tensor, landmarks: Tensor, squared: Tensor) -> Tensor:
    """``(N, landmarks)``, from the squared distances between them."""
    lengths = x.norm(dim=1, keepdim=True).clamp_min(1e-6)
    reaches = landmarks.norm(dim=1).clamp_min(1e-6)
    products = (lengths.square() + reaches.square() - squared) / 2
    return (products / (lengths * reaches)).clamp(-1.0, 1.0)


def summarize(bags: Bags, landmarks: Tensor, whitening: Tensor, by_cosines: bool) -> Tensor:
    """``(2, B, landmarks)``: each bag's mean embedding, and how far it has something like each landmark.

    The second is the best cosine of any of its instances, so a rare kind of instance counts. Without
    ``by_cosines`` it is the root of the bag's share near the landmark. The cost is linear in the instances.
    """
    squared = centred_squared_distance(bags.instances, landmarks)
    if by_cosines:
        presence = bag_max(cosines(bags.instances, landmarks, squared), bags.sizes)
    else:
        excess = (squared - squared.amin(1, keepdim=True)).div_(-_SOFTNESS).clamp_min_(-30)
        presence = bag_mean(excess.softmax(1), bags.sizes).sqrt()
    return torch.stack([bag_mean(likeness_(squared), bags.sizes) @ whitening, presence])


def summary_distances(a: Tensor, b: Tensor) -> Tensor:
    """``(2, A, B)`` squared distances between summaries, which stand in for `exact_distances`."""
    return squared_distance(a.double(), b.double()).float()


def extremes(bags: Bags) -> Tensor:
    """``(B, 2 D)``: each column's largest value and negated smallest, for Gartner's minimax kernel."""
    return torch.cat([bag_max(bags.instances, bags.sizes), bag_max(-bags.instances, bags.sizes)], 1)


def band_means(bags: Bags, bands: int) -> Tensor:
    """``(B, bands, D)``: each horizontal band of the picture, as the mean of the regions in it, by area."""
    areas = bags.areas
    if areas is None or areas.shape[1] != bands:
        warnings.warn(
            "the model was fitted on bags with areas, but these have none, so its answers are less accurate",
            stacklevel=2,
        )
        areas = bags.instances.new_ones(bags.instances.shape[0], bands)
    shares = areas / spread(bag_sum(areas, bags.sizes), bags.sizes, areas.shape[0]).clamp_min(1e-12)
    return torch.stack(
        [bag_sum(bags.instances * share[:, None], bags.sizes) for share in shares.unbind(1)], 1
    )


def scene_whitening(centred: Tensor) -> Tensor:
    """``(D, k)``: damps the directions in which ``(B, bands, D)`` vary most, so that finer ones count too."""
    _, singular, axes = torch.linalg.svd(centred.flatten(0, 1), full_matrices=False)
    variance = singular.square()
    return (axes.T * (variance + variance.sum() / centred.shape[2] + 1e-12).rsqrt())[:, :_SCENE_AXES]


def scenes(bands: Tensor) -> Tensor:
    """Unit vectors for whole pictures: the whitened bands, and their sum, which ignores the layout."""
    return F.normalize(torch.cat([bands.flatten(1), 0.6 * bands.sum(1)], 1), dim=1)
