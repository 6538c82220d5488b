"""Attention among the tokens of each bag: exact in small bags, and Nystrom's approximation in large ones."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchmil.bags import Bags
from torchmil.runtime import upload

_EXACT_UP_TO = 4  # times the landmarks: below that, the approximation saves nothing
_INVERSE_STEPS = 6


class _Block(NamedTuple):
    """Bags of similar sizes, padded: the ``(b, L)`` token in each slot, and the ``(b, 1)`` lengths."""

    tokens: Tensor
    lengths: Tensor
    exact: bool


class BagAttention:
    """Attends within bags whose tokens are packed as B class tokens, then each bag's instances.

    Bags are padded only to others of at most twice their size, so memory is linear in the tokens. A bag's
    result does not depend on the other bags.
    """

    def __init__(self, bags: Bags, landmarks: int) -> None:
        self.landmarks = landmarks
        self.blocks: list[_Block] = []
        if torch.compiler.is_compiling():
            self._plan_for_any_sizes(bags)
        else:
            self._plan(bags.host_sizes, bags.device)

    def _plan_for_any_sizes(self, bags: Bags) -> None:
        """A traced graph cannot sort the bags by size. It takes each both ways, and keeps the right one."""
        count, total = bags.sizes.shape[0], bags.instances.shape[0]
        short = _EXACT_UP_TO * self.landmarks
        members = torch.arange(count, device=bags.device)
        lengths = bags.sizes[:, None] + 1
        starts = bags.sizes.cumsum(0) - bags.sizes
        for width, exact in ((short, True), (total + 1, False)):
            slots = torch.arange(width, device=bags.device)
            is_instance = (slots > 0) & (slots < lengths)
            tokens = torch.where(is_instance, count + starts[:, None] + slots - 1, members[:, None])
            self.blocks.append(_Block(tokens, lengths, exact))
        first = torch.where(lengths[:, 0] <= short, members * short, count * short + members * (total + 1))
        places = torch.arange(total, device=bags.device) + (first + 1 - starts)[bags.bag_index]
        self.slot_of = torch.cat([first, places])

    def _plan(self, sizes: np.ndarray, device: torch.device) -> None:
        lengths, firsts = sizes + 1, len(sizes) + sizes.cumsum() - sizes
        exact = lengths <= _EXACT_UP_TO * self.landmarks
        kinds = 2 * np.ceil(np.log2(np.maximum(lengths, 64))) + exact
        slot_of, used = np.empty(lengths.sum(), dtype=np.int64), 0
        for kind in np.unique(kinds):
            members = np.flatnonzero(kinds == kind)
            slots = np.arange(lengths[members].max())
            real = slots < lengths[members, None]
            tokens = np.where(real & (slots > 0), firsts[members, None] + slots - 1, members[:, None])
            slot_of[tokens[real]] = used + np.flatnonzero(real)
            used += real.size
            self.blocks.append(
                _Block(upload(tokens, device), upload(lengths[members, None], device), bool(kind % 2))
            )
        self.slot_of = upload(slot_of, device)

    def __call__(self, projections: Tensor, heads: int) -> Tensor:
        """``(tokens, H)`` from each token's query, key and value side by side, ``(tokens, 3 H)``."""
        parts = []
        for tokens, lengths, exact in self.blocks:
            padded = (
                projections.index_select(0, tokens.flatten())
                .unflatten(0, tokens.shape)
                .unflatten(2, (3, heads, -1))
            )
            q, k, v = padded.permute(2, 0, 3, 1, 4)
            slots = torch.arange(tokens.shape[1], device=tokens.device)
            real = (slots < lengths)[:, None, None]
            if exact:
                found = F.scaled_dot_product_attention(q, k, v, real)
            else:
                found = _nystrom(q, k, v, real, slots * self.landmarks // lengths, self.landmarks)
            parts.append(found.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(parts).index_select(0, self.slot_of)


def _nystrom(q: Tensor, k: Tensor, v: Tensor, real: Tensor, runs: Tensor, landmarks: int) -> Tensor:
    """Xiong et al.'s attention through landmarks, which are the means of the ``(b, L)`` runs of tokens."""
    members = (runs[:, None] == torch.arange(landmarks, device=q.device)[:, None]).to(q.dtype)
    members = members / members.sum(2, keepdim=True).clamp_min(1)
    q_means, k_means = (torch.einsum("bml,bhld->bhmd", members, each) for each in (q, k))
    between = (q_means @ k_means.mT / q.shape[-1] ** 0.5).softmax(-1)
    gathered = _pseudo_inverse(between) @ F.scaled_dot_product_attention(q_means, k, v, real)
    return F.scaled_dot_product_attention(q, k_means, gathered)


def _pseudo_inverse(a: Tensor) -> Tensor:
    """A few steps of a third-order iteration, for matrices whose positive rows sum to one."""
    eye = torch.eye(a.shape[-1], device=a.device, dtype=a.dtype)
    z = a.mT / a.sum(-2, keepdim=True).amax(-1, keepdim=True)
    for _ in range(_INVERSE_STEPS):
        az = a @ z
        z = z @ (3.25 * eye - az @ (3.75 * eye - az @ (1.75 * eye - 0.25 * az)))
    return z
