"""The network of Shao et al.'s TransMIL."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.bags import Bags, bag_log_softmax, bag_max, bag_sum, packed_rows, spread
from torchmil.core.devices import at_least_float32, upload
from torchmil.core.errors import InputError, check_count
from torchmil.nn.pooling import check_bags, check_dropout, drop

# Tell each tile what lies around it.


class PyramidPositions(nn.Module):
    """TransMIL's position encoding: depthwise convolutions of 7, 5 and 3 cells over a grid of the tiles.

    The paper folds the list of tiles into a square. Here a square of as many cells, and at most ``grid`` a
    side, is laid over the tiles' coordinates. Tiles that share a cell are averaged. Neither the origin nor
    the unit of the coordinates matters, and far-flung tiles cost no more memory than dense ones.
    """

    def __init__(self, width: int, grid: int | None) -> None:
        super().__init__()
        self.grid = grid
        device = torch.get_default_device()
        self.kernels = nn.ParameterList(
            torch.zeros(width, 1, side, side, device=device) for side in (7, 5, 3)
        )

    def forward(self, bags: Bags) -> Tensor:
        """``(total, width)`` to add to the instances."""
        assert bags.coords is not None
        if bags.coords.shape[1:] != (2,):
            raise InputError(f"coords must be (instances, 2), got {tuple(bags.coords.shape)}")
        x = bags.instances
        cells = self._cells(bags)
        if torch.compiler.is_compiling():  # which cannot sort the bags by size
            side = self.grid or torch.sym_int(torch.sym_sqrt(x.shape[0])) + 1
            return self._around(x, cells, bags.bag_index, bags.sizes.shape[0], side)
        sides = np.ceil(np.sqrt(bags.host_sizes)).astype(np.int64).clip(None, self.grid or 2**31)
        result = torch.zeros_like(x)
        kinds = np.ceil(np.log2(np.maximum(sides, 4)))
        for kind in np.unique(kinds):  # grids of similar sizes share one convolution
            members = np.flatnonzero(kinds == kind)
            sizes = bags.host_sizes[members]
            rows = upload(packed_rows(bags.host_starts[members], sizes), x.device)
            sheet = upload(np.repeat(np.arange(len(members)), sizes), x.device)
            around = self._around(
                x.index_select(0, rows), cells[rows], sheet, len(members), int(sides[members].max())
            )
            result = result.index_copy(0, rows, around)
        return result

    def _cells(self, bags: Bags) -> Tensor:
        """``(total, 2)``: each tile's column and row in its bag's grid."""
        assert bags.coords is not None
        owner = bags.bag_index
        coords = bags.coords.double().nan_to_num(0, 0, 0)
        sides = bags.sizes.double().sqrt().ceil().clamp_max(self.grid or 2**31)
        offsets = coords + bag_max(-coords, bags.sizes)[owner]
        extents = bag_max(offsets, bags.sizes).amax(1).clamp_min(1e-30)
        return (offsets * ((sides - 1) / extents)[owner, None] + 0.5001).long()

    def _around(self, x: Tensor, cells: Tensor, sheet: Tensor, sheets: int, side: int) -> Tensor:
        """Lay each tile on its ``sheet`` of ``side`` x ``side`` cells, convolve, and read its cell back."""
        kernel = sum(F.pad(each, [(7 - each.shape[-1]) // 2] * 4) for each in self.kernels)
        cell = (sheet * side + cells[:, 1]) * side + cells[:, 0]
        counts = x.new_zeros(sheets * side * side, 1).index_add(0, cell, torch.ones_like(x[:, :1]))
        sums = x.new_zeros(counts.shape[0], x.shape[1]).index_add(0, cell, x)
        means = (sums / counts.clamp_min(1)).view(sheets, side, side, x.shape[1]).permute(0, 3, 1, 2)
        mixed = F.conv2d(means, kernel, padding=3, groups=x.shape[1])  # type: ignore[arg-type]
        return mixed.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, cell).to(x.dtype)


# Attention among the tokens of each bag: exact in small bags, and Nystrom's approximation in large ones.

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


class TransMILNetwork(nn.Module):
    """The network of `torchmil.TransMIL`: two layers of self-attention, with a position encoding between.

    Call it on B `Bags`. It returns ``(B, terms)`` logits, which it reads from a class token. Time and memory
    are linear in the instances. Their order makes no difference: positions come from ``bags.coords``, and
    bags without any get no position encoding.

    Args:
        features: the number of columns per instance.
        terms: the number of terms.
        hidden: the width of a token.
        dropout: the fraction of the embedded instances' units that is dropped in training.
        heads: the number of attention heads, which must divide ``hidden``.
        landmarks: the rank of the Nystrom attention. Bags of under four times as many get exact attention.
        positions: whether to have the position encoding. Without it, coordinates are ignored.
        grid: the most cells on a side of the position encoding's grid. By default, there are as many cells
            as tiles. If you train on samples of n tiles, give the root of n, so that whole bags look alike.

    >>> network, x = TransMILNetwork(4, terms=3).eval(), torch.randn(300, 4)
    >>> logits = network(Bags([x, x.flip(0)]))
    >>> tuple(logits.shape), torch.allclose(logits[0], logits[1], atol=1e-5)
    ((2, 3), True)
    """

    def __init__(
        self,
        features: int,
        terms: int,
        hidden: int = 128,
        dropout: float = 0.25,
        *,
        heads: int = 4,
        landmarks: int = 32,
        positions: bool = True,
        grid: int | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("hidden", hidden), ("heads", heads), ("landmarks", landmarks)):
            check_count(name, value)
        check_count("grid", grid, optional=True)
        check_dropout(dropout)
        if hidden % heads:
            raise InputError(f"hidden must be a multiple of heads, got {hidden} and {heads}")
        self.dropout, self.heads, self.landmarks = dropout, heads, landmarks
        self.encoder = nn.Linear(features, hidden)
        self.token = nn.Parameter(0.02 * torch.randn_like(self.encoder.bias[None]))
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in range(3))
        self.projections, self.mixer = nn.Linear(hidden, 3 * hidden, bias=False), nn.Linear(hidden, hidden)
        self.positions = PyramidPositions(hidden, grid) if positions else None
        self.query = nn.Linear(hidden, hidden, bias=False)
        self.keys_and_values = nn.Linear(hidden, 2 * hidden, bias=False)
        self.reader, self.classifier = nn.Linear(hidden, hidden), nn.Linear(hidden, terms)
        # Instances start as themselves, and mix only as far as that helps, so their evidence stays theirs.
        nn.init.zeros_(self.mixer.weight)
        nn.init.zeros_(self.mixer.bias)

    @property
    def bias(self) -> Tensor:
        """``(terms,)``: what is added to every bag's logits."""
        return self.classifier.bias

    def _first_layer(self, bags: Bags, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """The ``(B, hidden)`` class tokens and the ``(total, hidden)`` instances, after they have mixed."""
        check_bags(self, bags, self.encoder.in_features)
        x = drop(F.relu(self.encoder(bags.instances)), self.dropout * self.training, generator)
        attention = BagAttention(bags, self.landmarks)
        order = None if all(block.exact for block in attention.blocks) else _own_order(bags)
        count = bags.sizes.shape[0]
        tokens = torch.cat([self.token.expand(count, -1), x if order is None else x.index_select(0, order)])
        tokens = tokens + self.mixer(attention(self.projections(self.norms[0](tokens)), self.heads))
        token, x = tokens.split([count, x.shape[0]])
        if order is not None:
            x = x.index_select(0, order.argsort())
        if self.positions is not None and bags.coords is not None:
            x = x + self.positions(bags.with_instances(x))
        return token, x

    def _second_layer(self, bags: Bags, token: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, ``(total, heads)`` log attention and values. Only the class token asks, so it is exact."""
        keys, values = self.keys_and_values(self.norms[1](x)).unflatten(1, (2, self.heads, -1)).unbind(1)
        queries = spread(self.query(self.norms[1](token)), bags.sizes, x.shape[0]).view(keys.shape)
        energy = at_least_float32((queries * keys).sum(2)) / keys.shape[2] ** 0.5
        log_weights = bag_log_softmax(energy, bags.sizes)
        read = bag_sum(log_weights.clamp_min(-60).exp()[..., None] * values, bags.sizes)
        return self._classify(token, read), log_weights, values

    def _classify(self, token: Tensor, read: Tensor) -> Tensor:
        return at_least_float32(self.classifier(self.norms[2](token + self.reader(read.flatten(1)))))

    def forward(self, bags: Bags, generator: torch.Generator | None = None) -> Tensor:
        """Return ``(B, terms)`` logits. ``generator`` draws the dropout, and must be on the bags' device."""
        return self._second_layer(bags, *self._first_layer(bags, generator))[0]

    def explain(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return the ``(B, terms)`` logits, and ``(instances, terms)`` evidence for each term.

        An instance's evidence is the logit that its bag would get if the class token read it alone, plus
        log(n a), where a is its attention averaged over the heads and n is the size of its bag.
        """
        pooled, logits, log_attention = self._parts(bags)
        return pooled, logits + log_attention

    def contributions(self, bags: Bags) -> tuple[Tensor, Tensor]:
        """As `explain`, but with each instance's logit times n a, which keeps its sign."""
        pooled, logits, log_attention = self._parts(bags)
        return pooled, logits * log_attention.exp()

    def _parts(self, bags: Bags) -> tuple[Tensor, Tensor, Tensor]:
        """The bags' logits, the instances' logits, and log(n a)."""
        token, x = self._first_layer(bags, None)
        logits, log_weights, values = self._second_layer(bags, token, x)
        even = spread(bags.sizes, bags.sizes, x.shape[0])[:, None] / self.heads
        alone = self._classify(spread(token, bags.sizes, x.shape[0]), values)
        return logits, alone, log_weights.logsumexp(1, keepdim=True) + even.log()


def _own_order(bags: Bags) -> Tensor:
    """Each bag's rows sorted along a fixed direction, so that its landmarks ignore the order they came in."""
    x = bags.instances.detach()[:, :: 1 + bags.width // 64].double()
    direction = torch.arange(1, x.shape[1] + 1, device=x.device, dtype=torch.float64).square().sin()
    order = (x * direction).sum(1).argsort()
    places = torch.arange(x.shape[0], device=x.device)
    return order[(bags.bag_index[order] * x.shape[0] + places).argsort()]  # ONNX has no stable sort
