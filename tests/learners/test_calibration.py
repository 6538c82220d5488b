"""The calibrator, against scikit-learn's logistic regression and against known truths."""

import numpy as np
import pytest
import torch
from samples import numpy
from sklearn.linear_model import LogisticRegression

from torchmil.evaluation import score_terms
from torchmil.learners.common.calibration import Calibrator
from torchmil.tasks import Terms

pytestmark = pytest.mark.usefixtures("real_defaults")


def fitted(scores, y, by_term=True, **options):
    calibrator = Calibrator(len(scores), y.shape[1], y.device, by_term)
    with torch.no_grad():
        return calibrator.requires_grad_(), calibrator.fit(scores, y, Terms(), **options)


def drawn(count, terms, device):
    logits = 2 * torch.randn(count, terms, device=device) - 1
    return logits, torch.bernoulli(logits.sigmoid())


def test_it_trusts_the_informative_member_and_undoes_overconfidence(device):
    logits, y = drawn(4000, 3, device)
    scores = torch.stack([5 * logits + 3, torch.randn_like(logits)])
    calibrator, _ = fitted(scores[:, :2000], y[:2000])
    found = score_terms(numpy(y[2000:]), numpy(calibrator(scores[:, 2000:]).sigmoid()), "abc")
    assert found["calibration_error"] < 0.025 and calibrator.shares[0] > 0.9


@pytest.mark.parametrize("by_term", [False, True])
def test_with_many_bags_it_is_a_weighted_logistic_regression(by_term, device):
    logits, y = drawn(3000, 1, device)
    scores = torch.stack([3 * logits + 3 * torch.randn_like(logits), logits + torch.randn_like(logits) + 2])
    weights = 1 + 2 * y
    _, found = fitted(scores, y, by_term, weights=weights)
    design = numpy(scores[..., 0].T)
    peer = LogisticRegression(C=1e4).fit(design, numpy(y[:, 0]), sample_weight=numpy(weights[:, 0]))
    np.testing.assert_allclose(numpy(found[:, 0]), peer.predict_proba(design)[:, 1], atol=0.02)


def test_unknown_labels_and_missing_scores_teach_nothing(device):
    logits, y = drawn(2000, 1, device)
    _, alone = fitted(logits[None, :1000], y[:1000], by_term=False)
    scores = logits.clone()
    y[1000:1500] = torch.nan
    y[1500:] = 1
    scores[1500:] = torch.nan
    _, found = fitted(scores[None], y, by_term=False)
    np.testing.assert_allclose(numpy(found[:1000]), numpy(alone), atol=0.01)
    assert found.isfinite().all()


def test_a_member_that_is_worse_than_chance_leaves_the_base_rates(device):
    logits, y = drawn(500, 2, device)
    y[::2, 1] = 0
    _, found = fitted(-logits[None], y)
    np.testing.assert_allclose(numpy(found), numpy(y.mean(0).expand_as(y)), atol=0.01)


def test_four_separable_bags_do_not_give_certainty(device):
    y = torch.tensor([[0.0], [0], [1], [1]], device=device)
    _, found = fitted(100 * y[None], y)
    assert 1 / 4 <= found[0] < 1 / 3 and 2 / 3 < found[3] <= 3 / 4  # Platt's targets are 1/4 and 3/4


def test_a_rare_term_is_raised_by_the_term_that_it_goes_with(device):
    logits, y = drawn(2000, 3, device)
    y[:, 1] = y[:, 0] * (torch.rand_like(y[:, 0]) < 0.3)
    logits[:, 1] = 0.1 * torch.randn_like(logits[:, 1])
    _, found = fitted(logits[None], y)
    assert found[logits[:, 0] > 1, 1].mean() > 1.5 * found[logits[:, 0] < -3, 1].mean()


def test_a_term_is_lowered_by_its_rival(device):
    """The scores share an error, which only the comparison of two terms takes out."""
    first = torch.bernoulli(torch.full((2000, 1), 0.5, device=device))
    y = torch.cat([first, 1 - first], 1)
    scores = 2 * y + 0.5 * torch.randn_like(y) + 2 * torch.randn_like(first)
    _, found = fitted(scores[None], y)
    assert ((found > 0.5) == y).float().mean() > 0.9 > ((scores > 1) == y).float().mean() + 0.15


def test_evenness_holds_the_members_weights_together(device):
    logits, y = drawn(300, 1, device)
    scores = torch.stack([logits, logits + 6 * torch.randn_like(logits)])
    free, even = (fitted(scores, y, evenness=evenness)[0].shares[0] for evenness in (0, 1000))
    assert free > 0.75 and even.item() == pytest.approx(0.5, abs=0.02)


def test_what_it_measures_of_the_terms_and_how_it_uses_that_by_hand():
    """Stored models depend on this formula."""
    y = torch.tensor([[1, 1], [1, 1], [1, 0], [0, 0], [0, torch.nan]])
    good = torch.tensor([[2.0, 3], [2, 3], [2, 1], [0, 1], [-1, 2]])
    calibrator, _ = fitted(torch.stack([good, 7 - good]), y)
    rates = np.array([3.5 / 6, 2.5 / 5])
    usual, spread = np.array([1, 2]), np.std([1, 1, 1, -1, -2, 1, 1, -1, -1, 0], ddof=1)
    company = np.log([[1, (1 / rates[1] + 5) / 8], [(1 / rates[0] + 5) / 7, 1]])
    values = {"log_weights": 0.1, "offset": 0.2, "rivalry": 0.3, "term_log_slopes": 0.4}
    values |= {"term_offsets": 0.5, "rarity_slopes": 0.6, "base_weight": 0.7, "company_weight": 0.8}
    for name, value in values.items():
        getattr(calibrator, name).data.fill_(value)
    base = np.log(rates / (1 - rates))
    logits = (np.array([3, 4]) - usual) * np.exp(0.6 * (base.mean() - base)) * np.exp(0.1) / spread + 0.2
    logits = logits * np.exp(0.4) + 0.5
    logits = logits - 0.3 * logits[::-1] + 0.7 * base
    chances = 1 / (1 + np.exp(-logits))
    expected = logits + 0.8 * chances @ company / chances.sum()
    found = calibrator(torch.tensor([[[3.0, 4]] * 2, [[9, -9]] * 2]))
    np.testing.assert_allclose(numpy(found), [expected] * 2, rtol=1e-5)
