"""Stateless tensor maths."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchmil.core.bags import Bags, as_bags
from torchmil.core.devices import Draws, at_least_float32, can_read, full_precision, upload
from torchmil.core.errors import InputError, check_count, check_positive
from torchmil.core.memory import MIB, chunk_budget, spans
from torchmil.kernels.distances import bag_distances, nearest_instances, root, squared_distance
from torchmil.kernels.texture import haar

__all__ = ["average_hausdorff", "haar_dwt", "kmeans", "prototype_distance", "prototype_similarity"]

# Checks of image batches as the stages take them.


def check_images(images: Tensor) -> None:
    """Require ``(B, 3, H, W)``, uint8 or float in 0..1. Floats cost one read from the device."""
    if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] != 3 or images.numel() == 0:
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"images must be a tensor of shape (B, 3, H, W), got {found}")
    if images.dtype == torch.uint8:
        return
    if not images.is_floating_point():
        raise InputError(f"images must be uint8, or float in 0..1; got {images.dtype}")
    if can_read(images):
        check_unit_range(*torch.stack(images.detach().aminmax()).tolist())


def check_unit_range(low: float, high: float) -> None:
    """Require float pixels in 0..1, give or take the overshoot of a resampling filter."""
    if low != low or high != high:
        raise InputError("the image has NaN pixels")
    if low < -0.25 or high > 1.25:
        hint = "; divide by 255 or pass uint8" if low >= 0 and high <= 255 else ""
        raise InputError(f"float pixels must lie in 0..1, but these span {low:g}..{high:g}{hint}")


# Distances from many instances to a few points, without a copy of the instances.


def centred_squared_distance(x: Tensor, points: Tensor) -> Tensor:
    """``(n, M)`` between rows that lie around the origin, as scaled instances do. Elsewhere it cancels."""
    squared = torch.addmm(points.square().sum(1), x, points.T, alpha=-2)
    return squared.add_(torch.linalg.vector_norm(x, dim=1, keepdim=True).square()).clamp_min(0)


# The two-dimensional Haar transform.


@full_precision
def haar_dwt(images: Tensor) -> Tensor:
    """Apply one level of the orthonormal Haar wavelet transform to each channel. It is differentiable.

    Args:
        images: ``(B, C, H, W)`` values in any range. An odd side is padded by repeating its last pixel.

    Returns:
        ``(B, C, 4, ceil(H / 2), ceil(W / 2))`` coefficients of the bands LL, LH, HL and HH, in that order.
        LH responds to horizontal edges, and is PyWavelets' cH.

    >>> import torch
    >>> haar_dwt(torch.tensor([[[[1.0, 1.0], [3.0, 3.0]]]])).flatten().tolist()
    [4.0, -2.0, 0.0, 0.0]
    """
    if images.ndim != 4:
        raise InputError(f"images must have the shape (B, C, H, W), got {tuple(images.shape)}")
    channels = images.shape[1]
    return haar(at_least_float32(images), tuple(range(channels))).unflatten(1, (channels, 4))


# The average Hausdorff distance between bags.


@full_precision
def average_hausdorff(
    a: Bags | Iterable[ArrayLike],
    b: Bags | Iterable[ArrayLike] | None = None,
    *,
    memory_budget: int | None = None,
) -> Tensor:
    """Compute the average Hausdorff distance between every bag of ``a`` and every bag of ``b``.

    AHD(A, B) = (sum_a min_b d(a, b) + sum_b min_a d(a, b)) / (|A| + |B|), where d is Euclidean. It stays
    accurate for near-duplicates and for data far from the origin, and it is differentiable.

    Args:
        a: `Bags`, or a list of matrices of shape ``(instances, D)``.
        b: more bags with D columns. By default, the bags of ``a`` are compared with each other.
        memory_budget: bytes of working memory for one tile of instance distances.

    Returns:
        ``(len(a), len(b))`` distances, in float32 unless the input is float64.

    >>> average_hausdorff([torch.tensor([[0.0], [3.0]])], [torch.tensor([[6.0]])])  # (6 + 3 + 3) / 3
    tensor([[4.]])
    """
    check_positive("memory_budget", memory_budget, optional=True)
    a = as_bags(a)
    b = a if b is None else as_bags(b)
    if a.sizes.shape[0] == 0 or b.sizes.shape[0] == 0:
        double = torch.float64 in (a.instances.dtype, b.instances.dtype)
        return a.instances.new_zeros((len(a), len(b)), dtype=torch.float64 if double else torch.float32)
    if a.width != b.width:
        raise InputError(f"a has {a.width} columns and b has {b.width}")
    return bag_distances(a, b, False, memory_budget)[0]


# Bags against prototypes: the feature mapping of EBMIL and MILES.


def prototype_distance(
    bags: Bags | Iterable[ArrayLike], prototypes: Tensor, *, memory_budget: int | None = None
) -> Tensor:
    """Compute the Euclidean distance from each prototype to each bag's nearest instance.

    It is differentiable. Data with many columns goes through a matrix product in the input's precision,
    so in float32 a distance below about 0.2% of the prototypes' spread may come out as zero.

    Args:
        bags: `Bags`, or a list of B matrices of shape ``(instances, D)``.
        prototypes: ``(P, D)`` points.
        memory_budget: bytes of working memory for one tile of instance distances.

    Returns:
        ``(B, P)`` distances.

    >>> prototype_distance([torch.tensor([[0.0, 0.0], [3.0, 0.0]])], torch.tensor([[3.0, 4.0]]))
    tensor([[4.]])
    """
    return root(nearest_squared(as_bags(bags), prototypes, memory_budget))


def prototype_similarity(
    bags: Bags | Iterable[ArrayLike],
    prototypes: Tensor,
    delta2: float | Tensor,
    *,
    memory_budget: int | None = None,
) -> Tensor:
    """Compute exp(-d^2 / delta2), where d is the `prototype_distance`. It is differentiable.

    Args:
        bags: `Bags`, or a list of B matrices of shape ``(instances, D)``.
        prototypes: ``(P, D)`` points.
        delta2: the width, in units of squared distance. It is a positive number, or a tensor that
            broadcasts to ``(B, P)``.
        memory_budget: bytes of working memory for one tile of instance distances.

    Returns:
        ``(B, P)`` similarities in 0..1. A bag that contains the prototype gets 1.

    >>> prototype_similarity([torch.tensor([[0.0], [3.0]])], torch.tensor([[3.0], [5.0]]), delta2=4.0)
    tensor([[1.0000, 0.3679]])
    """
    if not isinstance(delta2, Tensor):
        check_positive("delta2", delta2)
    return torch.exp(-nearest_squared(as_bags(bags), prototypes, memory_budget) / delta2)


@full_precision
def nearest_squared(bags: Bags, prototypes: Tensor, memory_budget: int | None = None) -> Tensor:
    """The square of `prototype_distance`."""
    prototypes = at_least_float32(torch.as_tensor(prototypes, device=bags.device))
    if prototypes.ndim != 2 or prototypes.shape[1] != bags.width:
        raise InputError(f"prototypes must have the shape (P, {bags.width}), got {tuple(prototypes.shape)}")
    check_positive("memory_budget", memory_budget, optional=True)
    if bags.sizes.shape[0] == 0 or prototypes.shape[0] == 0:
        dtype = torch.promote_types(prototypes.dtype, bags.instances.dtype)
        return prototypes.new_empty((len(bags), len(prototypes)), dtype=dtype)
    return nearest_instances(bags, prototypes, memory_budget)


# Many k-means runs at once.


@full_precision
@torch.no_grad()
def kmeans(
    points: Tensor,
    k: int,
    *,
    weights: Tensor | None = None,
    active: Tensor | None = None,
    init: Tensor | None = None,
    iterations: int = 10,
    seed: int = 0,
    memory_budget: int | None = None,
) -> Tensor:
    """Find cluster centres by Lloyd's algorithm, for one run or for a batch of G runs at once.

    Args:
        points: ``(N, D)`` points that all runs share, or ``(G, N, D)``.
        k: the number of centres per run. At most N are returned.
        weights: ``(G, N)`` weights of the points. A run ignores the points that it weights with zero.
        active: ``(G,)`` counts. Run g uses only its first ``active[g]`` centres; ignore its other rows.
        init: ``(G, k, D)`` starting centres. By default, points are drawn in proportion to their weights.
        iterations: the exact number of iterations. There is no test of convergence.
        seed: the seed for drawing the starting centres.
        memory_budget: bytes of working memory for one chunk of points.

    Returns:
        ``(G, k, D)`` centres, or ``(k, D)`` for one set of points without weights. They have no gradient.

    >>> kmeans(torch.tensor([[0.0], [1.0], [10.0], [11.0]]), 2).flatten().sort().values.tolist()
    [0.5, 10.5]
    """
    check_count("k", k)
    if points.ndim not in (2, 3) or points.shape[-2] == 0:
        raise InputError(f"points must be (N, D) or (G, N, D) and not empty, got {tuple(points.shape)}")
    single = points.ndim == 2 and weights is None
    origin = at_least_float32(points).mean(-2, keepdim=True)
    points = points - origin
    count, width = points.shape[-2:]
    if weights is None:
        weights = points.new_ones(1 if single else len(points), count)
    runs, k = len(weights), min(k, count)
    if init is None:
        # The largest log(u) / w are a weighted draw without replacement (Efraimidis and Spirakis).
        keys = Draws(seed, points.device).uniform(count).clamp_min(1e-9).log() / weights
        chosen = keys.topk(k).indices
        centres = points.expand(runs, count, width).gather(1, chosen[..., None].expand(-1, -1, width))
    else:
        centres, k = init - origin, init.shape[-2]
    ranks = torch.arange(k, device=points.device)
    barred = 0.0 if active is None else torch.where(ranks < active[:, None], 0.0, torch.inf)
    step = chunk_budget(memory_budget, points.device, cpu=8 * MIB) // (runs * k * points.element_size())
    for _ in range(iterations):
        sums, mass = torch.zeros_like(centres), centres.new_zeros(runs, k, 1)
        offset = (0.5 * centres.square().sum(-1) + barred)[..., None]
        for span in spans(count, step):
            part = points[..., span, :]
            closeness = (centres @ part.mT).sub_(offset)
            # A vectorised maximum and a comparison beat argmax; a tied point counts for both centres.
            member = closeness.ge_(closeness.amax(1, keepdim=True)).mul_(weights[:, None, span])
            sums += member @ part
            mass += member.sum(-1, keepdim=True)
        centres = torch.where(mass > 0, sums / mass, centres)
    return (centres + origin)[0] if single else centres + origin


# Cluster centres that a shared model may hold, because each averages the rows of several patients.

FEWEST_OWNERS = 4


def owners_of(bags: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Whom each of some bags belongs to: its group, or itself if the groups are too few to average."""
    return bags if groups is None or len(np.unique(groups)) < FEWEST_OWNERS else groups[bags]


@full_precision
@torch.no_grad()
def shared_centres(points: Tensor, owners: np.ndarray, count: int, seed: int) -> Tensor:
    """Up to ``count`` k-means centres of ``(N, D)`` points, none of which gives away a point or an owner.

    A centre is a mean over at least four owners, who count alike. A cluster of fewer takes in the nearest
    point of the nearest others. Far points count less, so that no outlier shows through.

    >>> points = torch.tensor([[0.0], [1.0], [2.0], [3.0], [10.0], [11.0], [12.0], [13.0]])
    >>> shared_centres(points, np.arange(8), 2, seed=0).flatten().round().sort().values.tolist()
    [2.0, 11.0]
    """
    names, numbers = np.unique(owners, return_inverse=True)
    numbers = numbers if len(names) >= FEWEST_OWNERS else np.arange(len(points))
    owner = upload(numbers, points.device)
    count = min(count, max(2, len(points) // FEWEST_OWNERS))
    centres = kmeans(points, count, iterations=5, seed=seed)
    origin = points.mean(0)
    distances = squared_distance(centres - origin, points - origin)
    by_owner = distances.new_full((len(centres), int(numbers.max()) + 1), torch.inf)
    by_owner.scatter_reduce_(1, owner.expand_as(distances), distances, "amin")
    reach = by_owner.topk(min(FEWEST_OWNERS, by_owner.shape[1]), largest=False).values[:, -1:]
    taken_in = (distances <= reach) & (distances == by_owner[:, owner])
    members = (taken_in | (distances == distances.amin(0))).to(points.dtype)
    points_of_owner = torch.zeros_like(by_owner).index_add_(1, owner, members)[:, owner]
    lengths = (points - origin).norm(dim=1)
    weights = members / points_of_owner.clamp_min(1) / lengths.clamp_min(lengths.median() + 1e-12)
    return weights / weights.sum(1, keepdim=True) @ points
