"""Each term of the masks' loss, against a calculation by hand."""

import math

import numpy as np
import pytest
import torch

from torchmil.annotator.maps import head as losses
from torchmil.annotator.maps.head import FOLDS, Examples, Head
from torchmil.core.devices import Draws

SHARES = torch.tensor([0.5, 0.3, 0.2])  # of two terms and none
CHANNELS = 4


@pytest.fixture
def draws(monkeypatch):
    monkeypatch.setattr(losses, "_DROPPED", 0)
    return Draws(0, torch.device("cpu"))


def head_with(shares):
    """A head that gives a cell of zeros those shares. The first channel raises the first logit."""
    head = Head(CHANNELS, len(shares)).requires_grad_(False)
    head.output_bias[:] = shares.log()[:, None]
    head.hidden[:, 0, 0] = 1
    head.output[:, 0, 0] = 1
    return head


def examples_with(**fields):
    """Three pictures of 1,000 cells, one in each fold, that have the first term and lack the second."""
    usual = Examples(
        cells=torch.zeros(1, 3000, CHANNELS),
        sizes=np.full(3, 1000),
        labels=torch.tensor([[1.0, 0, 1]] * 3),
        allowed=torch.tensor([[True, False, True]] * 3),
        folds=np.arange(3),
        teacher=torch.tensor([0.25, 0, 0.75]).expand(3000, 3),
        novelty=torch.zeros(3000),
        outlined=torch.zeros(0, CHANNELS),
        outlined_allowed=torch.zeros(0, 3, dtype=torch.bool),
        outlined_pictures=0,
    )
    return usual._replace(**fields)


def batch_of(examples, done=0.0):
    return losses._minibatch(
        examples, np.arange(3), done, np.random.default_rng(0), Draws(0, torch.device("cpu"))
    )


OUTLINED = {
    "outlined": torch.zeros(9, CHANNELS),
    "outlined_allowed": torch.tensor([[False, True, False]] * 9),
    "outlined_pictures": 15,
}
OUTLINE_LOSS = 15 / (15 + 5) * -math.log(0.3)


def test_log_odds_are_of_each_term_and_then_of_any():
    found = losses.log_odds(SHARES.log()[None] + 7, 1)[0]
    assert found.exp().tolist() == pytest.approx([0.5 / 0.5, 0.3 / 0.7, 0.8 / 0.2])


def test_presence_is_the_mean_over_the_known_labels():
    odds = torch.tensor([0.8, 0.4, 0.1]).logit()
    found = losses.presence_loss(odds, torch.tensor([1, 0, math.nan]))
    assert found.item() == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)
    assert losses.presence_loss(odds, torch.tensor([1, math.nan, math.nan])) == pytest.approx(-math.log(0.8))
    assert losses.presence_loss(odds, torch.full((3,), math.nan)) == 0


def test_permission_sums_the_allowed_columns():
    found = losses.permission_loss(SHARES.log(), torch.tensor([True, False, True]))
    assert found.item() == pytest.approx(-math.log(0.7))


@pytest.mark.parametrize(("revised", "first"), [(False, 0.1 / 0.4), (True, 0.025 / (0.025 + 0.012))])
def test_the_teacher_is_shared_among_the_allowed_columns(revised, first):
    teacher, allowed = torch.tensor([0.1, 0.6, 0.3]), torch.tensor([True, False, True])
    found = losses.teacher_loss(SHARES.log(), teacher, allowed, revised)
    assert found.item() == pytest.approx(-first * math.log(0.5) - (1 - first) * math.log(0.2))


def test_a_vote_is_the_mean_of_three_shares_of_the_best_cells():
    cells = torch.zeros(1000, CHANNELS)
    cells[500, 0] = 3
    blank = torch.full((500, CHANNELS), 9.0)
    votes = head_with(SHARES).votes(torch.cat([cells, blank])[None], torch.arange(1500)[None] < 1000)
    assert votes[0, :, 0].tolist() == pytest.approx([(3 + 0.3 + 0.03) / 3] * 3, 1e-5)


def test_the_loss_of_the_vote_by_hand(draws):
    presence = -(math.log(0.5) + math.log(0.7) + math.log(0.8)) / 3
    expected = presence + 0.3 * (2 / 3) * -math.log(0.7)  # each network sees two of the three pictures
    examples = examples_with(**OUTLINED)
    found = losses.vote_loss(head_with(SHARES), examples, batch_of(examples), draws)
    assert found.item() == pytest.approx(expected)


def test_a_network_learns_nothing_from_its_own_fold(draws):
    head = head_with(SHARES).requires_grad_()
    examples = examples_with(folds=np.ones(3, int))
    losses.vote_loss(head, examples, batch_of(examples), draws).backward()
    assert head.output_bias.grad.flatten(1).any(1).tolist() == [True, False, True]


def test_the_vote_learns_from_a_novel_speck_that_the_head_does_not_yet_know(draws):
    cells = torch.zeros(1, 1000, CHANNELS)
    cells[0, 500, 1] = 1
    cells = cells.repeat(1, 3, 1)
    gradients = []
    for novelty in (cells[0, :, 1], -cells[0, :, 1]):
        head = head_with(SHARES)
        head.hidden_bias.fill_(1)
        examples = examples_with(cells=cells, novelty=novelty)
        losses.vote_loss(head.requires_grad_(), examples, batch_of(examples), draws).backward()
        gradients.append(head.hidden.grad[:, 0, 1].sum().item())
    assert gradients[0] < 0 == gradients[1]


@pytest.mark.parametrize(("done", "first"), [(0.2, 0.25), (0.4, 0.0625 / (0.0625 + 0.03))])
def test_the_loss_of_the_masks_by_hand(draws, done, first):
    teacher = -first * math.log(0.5) - (1 - first) * math.log(0.2)
    expected = teacher + 0.3 * -math.log(0.7) + 2 * OUTLINE_LOSS
    examples = examples_with(**OUTLINED)
    found = losses.mask_loss(head_with(SHARES), examples, batch_of(examples, done), draws)
    assert found.item() == pytest.approx(expected)


def test_dropout_keeps_the_mean_of_a_channel():
    logits = losses._with_dropout(
        head_with(torch.ones(2)), torch.ones(FOLDS, 2000, 2, CHANNELS), Draws(0, torch.device("cpu"))
    )[..., 0]
    assert logits.unique().tolist() == [0, 1.25] and logits.mean().item() == pytest.approx(1, abs=0.03)
    assert torch.equal(logits[..., 0], logits[..., 1]), "all of a picture's cells lose the same channels"


def test_the_outlines_draw_on_all_their_cells(draws):
    cells = torch.zeros(1000, CHANNELS)
    cells[500:, 0] = math.log(3)  # which halves the share of the other columns
    examples = examples_with(**OUTLINED)
    examples = examples._replace(
        outlined=cells, outlined_allowed=examples.outlined_allowed[:1].expand(1000, 3)
    )
    found = losses.outline_loss(head_with(SHARES), examples, draws)
    assert found.item() == pytest.approx(OUTLINE_LOSS + 0.75 * math.log(2) / 2, abs=0.03)
