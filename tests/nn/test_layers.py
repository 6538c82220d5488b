import copy
import itertools

import numpy as np
import pytest
import torch
from gpytorch.variational import MeanFieldVariationalDistribution, VariationalStrategy
from samples import numpy, ragged
from scipy.special import log_expit, logsumexp

from torchmil import Bags
from torchmil.nn import BagELBO, BagPool, GatedAttentionPool, InstanceGP, PrototypeMap, SoftmaxBagLikelihood


def make_gp(device, **settings):
    gp = InstanceGP(torch.randn(4, 2, device=device), 2, outputscale=2.0, **settings)
    with torch.no_grad():
        for parameter in gp.variational_strategy._variational_distribution.parameters():
            parameter.uniform_(0.3, 0.9)
    return gp


def by_quadrature(mean, covariance, label, alpha):
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    grid = np.array(list(itertools.product(range(24), repeat=len(mean))))
    f = mean + nodes[grid] @ np.linalg.cholesky(covariance).T
    mass = (weights / weights.sum())[grid].prod(1)
    return mass @ log_expit((2 * label - 1) * logsumexp(alpha * f, axis=1) / alpha)


def test_the_elbo_equals_quadrature_and_scales_by_bags(device):
    gp, likelihood = make_gp(device), SoftmaxBagLikelihood(2.0, samples=100_000)
    x, sizes = torch.randn(5, 2, device=device), torch.tensor([3, 2], device=device)
    x[1] = x[0] + 0.1  # strongly correlated
    y = torch.tensor([[1, 0], [torch.nan, 1]], device=device)
    posterior = gp(x)
    mean, covariance = numpy(posterior.mean), numpy(posterior.covariance_matrix)
    expected = np.zeros((2, 2))
    for bag, term in ((0, 0), (0, 1), (1, 1)):
        rows = slice(0, 3) if bag == 0 else slice(3, 5)
        expected[bag, term] = by_quadrature(
            mean[term, rows], covariance[term, rows, rows], y[bag, term].item(), 2.0
        )
    np.testing.assert_allclose(numpy(likelihood.expected_log_prob(y, posterior, sizes)), expected, atol=0.01)
    m, s = map(numpy, gp.variational_strategy._variational_distribution.parameters())
    kl = 0.5 * (m**2 + s**2 - 1 - np.log(s**2)).sum()
    elbo = BagELBO(likelihood, gp, num_bags=4, beta=0.5)(posterior, y, sizes=sizes)
    assert elbo.item() == pytest.approx(expected.sum() / 2 - 0.5 * kl / 4, abs=0.01)


def test_the_posterior_equals_gpytorchs_own_strategy(device):
    gp, x = make_gp(device), torch.randn(6, 2, device=device)
    distribution = MeanFieldVariationalDistribution(4, torch.Size([2]))
    distribution.load_state_dict(gp.variational_strategy._variational_distribution.state_dict())
    theirs = VariationalStrategy(gp, gp.inducing_points.detach(), distribution, jitter_val=2e-3).to(device)
    theirs.variational_params_initialized.fill_(1)
    torch.testing.assert_close(gp(x).mean, theirs(x).mean, atol=5e-3, rtol=0)
    torch.testing.assert_close(gp(x).variance, theirs(x).variance, atol=1e-2, rtol=0)


@pytest.mark.parametrize("latents", [None, 1])
def test_gradients_reach_an_encoder_under_autocast(device, latents):
    encoder, gp = torch.nn.Linear(5, 2).to(device), make_gp(device, latents=latents)
    bags, elbo = Bags(ragged([3, 4], 5)).to(device), BagELBO(SoftmaxBagLikelihood(), gp, 2)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        loss = -elbo(gp(encoder(bags.instances)), torch.eye(2, device=device), sizes=bags.sizes)
    loss.backward()
    assert loss.dtype == torch.float32 and encoder.weight.grad.abs().sum() > 0
    assert all(p.grad is not None and p.grad.isfinite().all() for p in gp.parameters())
    assert copy.deepcopy(gp).double()(torch.zeros(1, 2, device=device)).mean.dtype == torch.float64


def test_size_correction_makes_copies_of_an_instance_count_once(device):
    logits = SoftmaxBagLikelihood(size_correction=True).logits(
        torch.full((1, 101), -2.0, device=device), torch.tensor([1, 100], device=device)
    )
    assert logits.flatten().tolist() == pytest.approx([-2, -2])


@pytest.mark.parametrize(
    ("mode", "plain"), [("mean", np.mean), ("max", np.max), ("sum", np.sum), ("logsumexp", logsumexp)]
)
def test_pooling_equals_a_loop(device, mode, plain):
    parts = ragged([1, 4, 2], 3)
    found = BagPool(mode)(Bags(parts).to(device))
    np.testing.assert_allclose(numpy(found), [plain(part, axis=0) for part in parts], atol=1e-6)


def test_attention_classifies_the_weighted_mean_of_each_bag(device):
    pool, bags = GatedAttentionPool(3, terms=2, hidden=4).to(device), Bags(ragged([2, 5], 3)).to(device)
    content, gate = pool.gates(bags[1]).chunk(2, -1)
    means = pool.heads(content.tanh() * gate.sigmoid()).softmax(0).T @ bags[1]
    torch.testing.assert_close(pool(bags)[1], pool.classifier(means).diagonal())


def test_prototypes_can_be_trained(device):
    layer = PrototypeMap(torch.zeros(1, 1, device=device), delta2=2.0)
    similarity = layer(Bags([[[1.0], [5.0]]]).to(device))
    similarity.backward()
    assert (similarity.item(), layer.prototypes.grad.item()) == pytest.approx((np.exp(-0.5), np.exp(-0.5)))
