"""CLAM's and TransMIL's networks against plain versions, and what the layers say to plain tensors."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import ragged

from torchmil import Bags, InputError, nn
from torchmil.core.devices import seeded
from torchmil.nn.transmil import BagAttention, PyramidPositions


def shaken(module):
    with seeded(0), torch.no_grad():
        for parameter in module.parameters():
            parameter.copy_(0.3 * torch.randn(parameter.shape))
    return module.eval()


@pytest.mark.parametrize(
    "layer",
    [
        nn.BagPool(),
        nn.GatedAttentionPool(4, 2),
        nn.PrototypeMap(torch.eye(4)),
        nn.AttentionNetwork(4, 2),
        nn.CLAMNetwork(4, 2),
        nn.TransMILNetwork(4, 2),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_plain_tensor_is_told_how_to_become_bags(layer):
    for given, cure in (
        (torch.ones(3, 4), "from_packed"),
        (torch.ones(2, 3, 4), "from_padded"),
        ([], "pack"),
    ):
        with pytest.raises(InputError, match=f"{type(layer).__name__} takes torchmil.Bags.*{cure}"):
            layer(given)


@pytest.mark.parametrize("shared", [False, True])
def test_the_logits_classify_the_pooled_embedding(shared, device):
    pool, bags = (
        shaken(nn.GatedAttentionPool(4, 3, shared=shared)).to(device),
        Bags(ragged([5, 1], 4)).to(device),
    )
    embedded = pool.embed(bags)
    assert embedded.shape == (2, 1 if shared else 3, 4)
    torch.testing.assert_close((embedded * pool.classifier.weight).sum(2) + pool.classifier.bias, pool(bags))


@pytest.mark.parametrize("multi_branch", [False, True])
def test_the_instance_loss_is_that_of_a_loop_over_bags(multi_branch, device):
    network = shaken(nn.CLAMNetwork(4, 2, 16, multi_branch=multi_branch, k=3)).to(device)
    bags = Bags(ragged([20, 1, 9], 4)).to(device)
    y = torch.tensor([[1, 0], [1, 1], [torch.nan, 1]], device=device)
    expected = []
    for bag, labels in zip(bags, y):
        hidden, k = network.encoder(bag).relu(), min(3, max(1, len(bag) // 4))
        attention, margins = (
            network.pool.instance_terms(Bags([hidden]))[0],
            network.instance_classifier(hidden),
        )
        for t, label in enumerate(labels):
            ranked = margins[attention[:, t].argsort(descending=True), t]
            signed = torch.cat([ranked[:k], -ranked[k:][-k:]]) if label == 1 else -ranked[:k]
            expected.append(F.softplus(1 - signed).mean() * ~label.isnan())
    logits, loss = network.with_instance_loss(bags, y)
    torch.testing.assert_close((logits, loss), (network(bags), torch.stack(expected).mean()))


def test_attention_is_exact_in_small_bags_and_close_in_large_ones(device):
    sizes = np.array([3, 400, 20, 290])
    parts = [np.sort(part, 0) for part in ragged(sizes + 1, 12)]  # so that runs of tokens are alike
    tokens = torch.tensor(np.concatenate([*(part[:1] for part in parts), *(part[1:] for part in parts)]))
    found = BagAttention(Bags(ragged(sizes, 1)).to(device), 16)(tokens.to(device), 1).cpu()
    for i, (part, rest) in enumerate(zip(parts, found[4:].split(sizes.tolist()))):
        q, k, v = torch.tensor(part).chunk(3, 1)
        exact = (q @ k.T / 2).softmax(1) @ v
        error = (torch.cat([found[i : i + 1], rest]) - exact).norm() / exact.norm()
        assert error < (1e-5 if len(part) < 64 else 0.2)


def test_on_a_full_grid_the_positions_are_the_papers_convolutions(device):
    layer, x = shaken(PyramidPositions(3, None)), torch.tensor(ragged([36], 3)[0])
    coords = torch.cartesian_prod(torch.arange(6), torch.arange(6)).flip(1)
    image = x.T.reshape(1, 3, 6, 6)
    expected = sum(F.conv2d(image, kernel, padding="same", groups=3) for kernel in layer.kernels)
    bags = Bags([x, x.flip(0)], coords=[coords, 256 * coords.flip(0) + 10**9])
    for found in (each := layer.to(device)(bags.to(device)).cpu())[:36], each[36:].flip(0):
        torch.testing.assert_close(found, expected[0].flatten(1).T, atol=1e-4, rtol=1e-4)


def test_transmil_heeds_coordinates_but_neither_order_nor_company(device):
    network, sizes = shaken(nn.TransMILNetwork(4, 2, 16, landmarks=8)).to(device), [300, 5, 270, 40, 1]
    parts, coords = ragged(sizes, 4), ragged(sizes, 2, seed=1)
    coords[0][0] = 1e9  # a dense grid of that span would not fit in memory
    logits, evidence = network.explain(Bags(parts, coords=coords).to(device))
    for i, rows in enumerate(evidence.split(sizes)):
        alone = network.explain(Bags([parts[i][::-1]], coords=[coords[i][::-1]]).to(device))
        torch.testing.assert_close((alone[0][0], alone[1].flip(0)), (logits[i], rows), atol=1e-4, rtol=1e-4)
    moved = network(Bags(parts, coords=[each[::-1] for each in coords]).to(device))
    assert (moved - logits)[3].abs().max() > 1e-3
