"""The network of Shao et al.'s TransMIL."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.bags import Bags
from torchmil.bags.segments import bag_log_softmax, bag_sum, spread
from torchmil.errors import InputError, check_count
from torchmil.nn.checks import check_bags, check_dropout
from torchmil.nn.dropout import drop
from torchmil.nn.positions import PyramidPositions
from torchmil.nn.self_attention import BagAttention
from torchmil.runtime import at_least_float32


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
