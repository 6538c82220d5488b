"""Connected pieces by a flood from each unvisited node, and the joining of strays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmil.kernels.connectivity import NO_OFFER
from torchmil.kernels.cpu.compiling import exact
from torchmil.kernels.cpu.threads import in_parallel


def components(labels: Tensor, neighbours: Tensor) -> Tensor:
    piece = labels.new_full(labels.shape, -1)
    scratch = [(labels.shape[1], np.int64)]
    in_parallel(
        _components,
        len(labels),
        neighbours.numel(),
        labels.contiguous(),
        neighbours.contiguous(),
        piece,
        scratch=scratch,
    )
    return piece


@exact
def _components(start: int, stop: int, labels: Any, neighbours: Any, piece: Any, stack: Any) -> None:
    for image in range(start, stop):
        for first in range(labels.shape[1]):
            if piece[image, first] >= 0:
                continue
            piece[image, first], stack[0], depth = first, first, 1
            while depth:
                depth -= 1
                node = stack[depth]
                for k in range(neighbours.shape[2]):
                    other = neighbours[image, node, k]
                    if piece[image, other] < 0 and labels[image, other] == labels[image, first]:
                        piece[image, other], stack[depth] = first, other
                        depth += 1


def join_strays(region: Tensor, piece: Tensor, neighbours: Tensor, price: Tensor, count: int) -> Tensor:
    joined = region.clone(memory_format=torch.contiguous_format)
    graph = piece.contiguous(), neighbours.contiguous(), price.contiguous()
    scratch = [(piece.shape[1], np.int64)]
    in_parallel(_join, len(region), neighbours.numel(), *graph, count, joined, scratch=scratch)
    return joined


@exact
def _join(
    start: int, stop: int, piece: Any, neighbours: Any, price: Any, count: int, region: Any, best: Any
) -> None:
    nodes = piece.shape[1]
    for image in range(start, stop):
        changed = True
        while changed:
            for node in range(nodes):
                best[node] = NO_OFFER
            for node in range(nodes):
                for k in range(neighbours.shape[2] if region[image, node] < 0 else 0):
                    theirs, mine = region[image, neighbours[image, node, k]], piece[image, node]
                    if theirs >= 0:
                        best[mine] = min(best[mine], np.int64(price[image, node, k]) * count + theirs)
            changed = False
            for node in range(nodes):
                if best[piece[image, node]] < NO_OFFER:
                    region[image, node], changed = best[piece[image, node]] % count, True
