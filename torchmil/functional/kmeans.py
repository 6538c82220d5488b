"""Many k-means runs at once."""

import torch
from torch import Tensor

from torchmil.errors import InputError, check_count
from torchmil.runtime import MIB, Draws, at_least_float32, chunk_budget, full_precision, spans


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
