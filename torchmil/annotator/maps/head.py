"""The head, which gives each cell a term or none, and the losses that it learns from.

Its K columns are the terms, and then none.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchmil.core.devices import Draws, constant, is_accelerator, upload
from torchmil.core.progress import Progress, progress_bar

FOLDS = 3
RATE = 0.01
_HIDDEN = 48
_SHARES = (0.001, 0.01, 0.1)  # of a picture's cells, that a term may take
_PER_SHARE = 4  # cells that stand for each share in a step
_RANDOM_CELLS = 96  # of each picture in a step
_OUTLINED_CELLS = 256
_BATCH = 16
_DECAY = 0.05
_DROPPED = 0.2  # of the channels of each picture
_NOVELTY = 3.0
_PERMISSION = 0.3
_OUTLINES = 2.0
_HALF_TRUSTED = 5  # this many outlined pictures get half of the full weight
_TEACHER_ALONE = 0.3  # of the steps


class Head(nn.Module):
    """Three networks of two layers. Each is first trained without one fold, and so can be tested on it.

    Attributes:
        share_logits: ``(K, shares)``: how much each share of the best cells says of a column.
    """

    def __init__(self, channels: int, columns: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.zeros(FOLDS, _HIDDEN, channels, device="cpu", dtype=torch.float32))
        self.hidden_bias = nn.Parameter(self.hidden.new_zeros(FOLDS, _HIDDEN, 1))
        self.output = nn.Parameter(self.hidden.new_zeros(FOLDS, columns, _HIDDEN))
        self.output_bias = nn.Parameter(self.hidden.new_zeros(FOLDS, columns, 1))
        self.share_logits = nn.Parameter(self.hidden.new_zeros(columns, len(_SHARES)))

    @torch.no_grad()
    def initialize(self, background: bool, draws: Draws) -> None:
        self.hidden.copy_(draws.normal(*self.hidden.shape) / (3 * self.hidden.shape[2]) ** 0.5)
        self.output.copy_(draws.normal(*self.output.shape) / 100)
        self.hidden_bias.zero_()
        self.output_bias.zero_()[:, -1] = 2 if background else -5

    def forward(self, cells: Tensor) -> Tensor:
        """``(3, K, N)`` logits, for ``(N, C)`` cells or for each network's own ``(3, N, C)``."""
        if cells.ndim == 2:  # one product is far quicker than three
            hidden = torch.addmm(self.hidden_bias.flatten(), cells, self.hidden.flatten(0, 1).T)
            hidden = hidden.relu_().T.unflatten(0, self.hidden.shape[:2])
        else:
            hidden = torch.baddbmm(self.hidden_bias, self.hidden, cells.mT).relu_()
        return torch.baddbmm(self.output_bias, self.output, hidden)

    def pool(self, by_share: Tensor) -> Tensor:
        """``(..., K, shares)`` log-odds to a picture's ``(..., K)``."""
        return (by_share * self.share_logits.softmax(1)).sum(-1)

    def votes(self, cells: Tensor, counted: Tensor) -> Tensor:
        """``(B, 3, K)``: each network's log-odds that a picture has each term, and then any term.

        Of the ``(B, N, C)`` cells, only those count that the ``(B, N)`` booleans mark.
        """
        odds = log_odds(self(cells.flatten(0, 1)), 1).unflatten(2, counted.shape).masked_fill(~counted, -1e4)
        best = odds.topk(1 + int(_SHARES[-1] * counted.shape[1])).values
        shares = constant(_SHARES, cells, torch.float32)
        counts = (counted.sum(1, keepdim=True) * shares).round().clamp(1, best.shape[-1])
        totals = best.cumsum(-1).gather(-1, (counts.long() - 1).expand(*best.shape[:2], -1, -1))
        return self.pool((totals / counts).permute(2, 0, 1, 3))


def log_odds(logits: Tensor, dim: int) -> Tensor:
    """Of each term against all the other columns, and in the place of none, of any term."""
    shifted = logits - logits.detach().amax(dim, keepdim=True)
    weights = shifted.exp().movedim(dim, -2)
    others = (1 - torch.eye(weights.shape[-2], device=logits.device, dtype=logits.dtype)) @ weights
    odds = shifted - others.clamp_min(1e-20).log().movedim(-2, dim)
    terms, none = odds.split([odds.shape[dim] - 1, 1], dim)
    return torch.cat([terms, -none], dim)


class Examples(NamedTuple):
    """What the head learns from.

    Attributes:
        cells: ``(copies, total, C)``, picture after picture. Further copies show them in other stains.
        sizes: ``(pictures,)``: how many cells each has.
        labels: ``(pictures, K)``: 1, 0 or NaN for each term, and then for having any.
        allowed: ``(pictures, K)`` booleans: the columns that a picture's cells may show.
        folds: ``(pictures,)``.
        teacher: ``(total, K)`` probabilities from the regions or from the head's own masks.
        novelty: ``(total,)`` from `novelty`.
        outlined, outlined_allowed: ``(P, C)`` cells under the outlines, and their ``(P, K)`` columns.
        outlined_pictures: how many pictures those come from.
    """

    cells: Tensor
    sizes: np.ndarray
    labels: Tensor
    allowed: Tensor
    folds: np.ndarray
    teacher: Tensor
    novelty: Tensor
    outlined: Tensor
    outlined_allowed: Tensor
    outlined_pictures: int

    @property
    def starts(self) -> np.ndarray:
        return self.sizes.cumsum() - self.sizes

    def rows_of(self, picture: int) -> slice:
        start = int(self.sizes[:picture].sum())
        return slice(start, start + int(self.sizes[picture]))


def head_labels(y: Tensor, healthy: int | None, background: bool) -> tuple[Tensor, Tensor]:
    """The ``labels`` and the ``allowed`` columns of `Examples`, for ``(B, terms)`` of 1, 0 or NaN."""
    if healthy is not None:
        y = y.masked_fill(torch.arange(y.shape[1], device=y.device) == healthy, 0)
    has_any = y.amax(1, keepdim=True).masked_fill((y == 1).any(1, keepdim=True), 1)
    return torch.cat([y, has_any], 1), torch.cat([y != 0, (has_any == 0) | background], 1)


class PictureBatch(NamedTuple):
    """The pictures of one step. All is on the device, and has the same shapes in every step.

    Attributes:
        pictures, copies: their ``(B,)`` positions among the examples, and which copy of each is shown.
        starts, sizes, folds: ``(B,)``, as in `Examples`.
        rows, cells: ``(B, n)`` of their cells at random, and the ``(3, B, n, C)`` values for each network.
        revised: 1 once the head may trust itself above its teacher and the cells' novelty, and 0 before.
    """

    pictures: Tensor
    copies: Tensor
    starts: Tensor
    sizes: Tensor
    folds: Tensor
    rows: Tensor
    cells: Tensor
    revised: Tensor


Loss = Callable[[Head, Examples, PictureBatch, Draws], Tensor]


def presence_loss(odds: Tensor, labels: Tensor) -> Tensor:
    """The best cells tell whether a picture has a term: binary cross-entropy, over the known labels."""
    losses = F.binary_cross_entropy_with_logits(odds, labels.nan_to_num(), reduction="none")
    known = ~labels.isnan()
    return (losses * known).sum() / known.sum().clamp_min(1)


def permission_loss(log_p: Tensor, allowed: Tensor) -> Tensor:
    """A cell shows one of the columns that are allowed there: -log of the sum of their probabilities."""
    return -log_p.masked_fill(~allowed, -1e4).logsumexp(-1)


def teacher_loss(log_p: Tensor, teacher: Tensor, allowed: Tensor, revised: Tensor) -> Tensor:
    """A cell agrees with its teacher. Once ``revised``, the head's own belief counts twice as much."""
    belief = teacher.clamp_min(1e-3).log() + 2 * revised * log_p.detach()
    return -(belief.masked_fill(~allowed, -1e4).softmax(-1) * log_p).sum(-1).mean()


def train(
    head: Head, examples: Examples, loss: Loss, steps: int, rate: float, seed: int, progress: Progress
) -> None:
    """Lower a loss by AdamW, in one cycle that peaks at ``rate``."""
    rng = np.random.default_rng(seed)
    draws = Draws(seed, head.hidden.device)
    optimizer = torch.optim.AdamW(head.requires_grad_().parameters(), weight_decay=_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps + 10, pct_start=0.15)
    _, mixes, counts = np.unique(examples.allowed.cpu(), axis=0, return_inverse=True, return_counts=True)
    chances = counts[mixes.ravel()] ** -0.5  # rare mixes of terms come more often
    with torch.enable_grad(), progress_bar(steps, "learning maps", progress, "step") as bar:
        for step in range(steps):
            pictures = rng.choice(len(chances), _BATCH, p=chances / chances.sum())
            optimizer.zero_grad()
            loss(head, examples, _minibatch(examples, pictures, step / steps, rng, draws), draws).backward()
            optimizer.step()
            schedule.step()
            bar.update()
    head.requires_grad_(False).zero_grad()


def _minibatch(
    examples: Examples, pictures: np.ndarray, done: float, rng: np.random.Generator, draws: Draws
) -> PictureBatch:
    copies = np.array([rng.integers(len(examples.cells)) for _ in pictures])
    starts, sizes = examples.starts[pictures], examples.sizes[pictures]
    offsets = rng.integers(sizes[:, None], size=(len(pictures), _RANDOM_CELLS))
    rows = upload(starts[:, None] + offsets, draws.device)
    revised = np.full(len(pictures), done > _TEACHER_ALONE)
    facts = upload(
        np.stack([pictures, copies, starts, sizes, examples.folds[pictures], revised]), draws.device
    )
    cells = examples.cells[facts[1, :, None], rows].expand(FOLDS, -1, -1, -1)
    return PictureBatch(facts[0], facts[1], facts[2], facts[3], facts[4], rows, cells, facts[5, 0])


def vote_loss(head: Head, examples: Examples, batch: PictureBatch, draws: Draws) -> Tensor:
    """Presence + 0.3 permission, from the terms alone. Each network is kept from its own fold."""
    pictures = batch.pictures
    seen = (batch.folds != torch.arange(FOLDS, device=draws.device)[:, None])[..., None]
    log_p = _with_dropout(head, batch.cells, draws).log_softmax(-1)
    permission = (permission_loss(log_p, examples.allowed[pictures, None]) * seen).mean()

    places = draws.uniform(len(pictures), len(_SHARES), _PER_SHARE)
    best = examples.cells[batch.copies[:, None], _best_rows(head, examples, batch, places)]
    odds = log_odds(_with_dropout(head, best, draws), -1)
    by_share = odds.unflatten(2, (-1, *places.shape[1:])).diagonal(dim1=2, dim2=5).mean(3).mT
    presence = presence_loss(head.pool(by_share), examples.labels[pictures].where(seen, torch.nan))
    return presence + _PERMISSION * permission


def cells_loss(head: Head, cells: Tensor, counted: Tensor, labels: Tensor, allowed: Tensor) -> Tensor:
    """`vote_loss` on all the ``(B, N, C)`` cells of some pictures, for gradients that go on to a backbone."""
    votes = head.votes(cells, counted)
    log_p = head(cells.flatten(0, 1)).mT.log_softmax(-1).unflatten(1, counted.shape)
    permission = permission_loss(log_p, allowed[:, None]).mean()
    return presence_loss(votes, labels[:, None].expand_as(votes)) + _PERMISSION * permission


def mask_loss(head: Head, examples: Examples, batch: PictureBatch, draws: Draws) -> Tensor:
    """Teacher + 0.3 permission + 2 outlines, from all the pictures."""
    allowed = examples.allowed[batch.pictures, None]
    teacher = examples.teacher[batch.rows].float()
    log_p = _with_dropout(head, batch.cells, draws).log_softmax(-1)
    return (
        teacher_loss(log_p, teacher, allowed, batch.revised)
        + _PERMISSION * permission_loss(log_p, allowed).mean()
        + _OUTLINES * outline_loss(head, examples, draws)
    )


def outline_loss(head: Head, examples: Examples, draws: Draws) -> Tensor | float:
    """The permission loss under the outlines. A very few count less, or their stain would be learned."""
    if not examples.outlined_pictures:
        return 0.0
    points = (draws.uniform(FOLDS, _OUTLINED_CELLS, 1) * (len(examples.outlined) - 1)).long()
    log_p = _with_dropout(head, examples.outlined[points], draws).log_softmax(-1)
    trust = examples.outlined_pictures / (examples.outlined_pictures + _HALF_TRUSTED)
    return trust * permission_loss(log_p, examples.outlined_allowed[points]).mean()


def _with_dropout(head: Head, cells: Tensor, draws: Draws) -> Tensor:
    """``(3, B, n, K)`` logits for ``(3, B, n, C)`` cells. Each of the B pictures loses some channels."""
    kept = draws.uniform(*cells.shape[:2], 1, cells.shape[3]) >= _DROPPED
    return head((cells * (kept.float() / (1 - _DROPPED))).flatten(1, 2)).mT.unflatten(1, cells.shape[1:3])


@torch.no_grad()
def _best_rows(head: Head, examples: Examples, batch: PictureBatch, places: Tensor) -> Tensor:
    """``(3, B, K * shares * n)``: a sample of each share of each column's best cells in each picture.

    Only these need gradients. ``places`` are ``(B, shares, n)`` numbers in 0..1. At first novel cells are
    favoured, or a head that knows nothing yet would never meet a speck.
    """
    first, size = batch.starts[:, None], batch.sizes[:, None]
    ranks = (places * constant(_SHARES, places, torch.float32)[:, None]).flatten(1).mul(size).long()
    favour = _NOVELTY * (1 - batch.revised)
    if is_accelerator(places.device):  # all at once, and padded to one size
        offsets = torch.arange(int(examples.sizes.max()), device=places.device)
        rows = first + offsets.minimum(size - 1)
        cells = examples.cells[batch.copies[:, None], rows]
        bonus = (favour * examples.novelty[rows]).masked_fill(offsets >= size, -torch.inf)
        order = _ranked(head, cells, bonus, ranks)
    else:  # one by one, so that each stays in the cache
        spans = [
            slice(start, start + count) for start, count in zip(batch.starts.tolist(), batch.sizes.tolist())
        ]
        pictures = zip(batch.copies.tolist(), spans, ranks.split(1))
        found = [
            _ranked(head, examples.cells[None, copy, span], favour * examples.novelty[None, span], each)
            for copy, span, each in pictures
        ]
        order = torch.cat(found, 1)
    return first + order


def _ranked(head: Head, cells: Tensor, bonus: Tensor, ranks: Tensor) -> Tensor:
    """``(3, B, K * r)``: which of the ``(B, N, C)`` cells have the ``(B, r)`` ranks in each column."""
    scores = head(cells.flatten(0, 1).float()).log_softmax(1).unflatten(2, bonus.shape)
    scores[:, -1].neg_()
    scores += bonus
    count = bonus.shape[1]
    order = scores.topk(min(count, 2 + int(_SHARES[-1] * count))).indices
    return order.gather(3, ranks.expand(*order.shape[:2], -1, -1)).transpose(1, 2).flatten(2)
