"""Train the networks of PyPI's unrelated torchmil on prepared splits. It runs in that package's environment.

PYTHON -P neural_peer.py JOBS RESULTS
"""

import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


def _network(name: str, width: int) -> Any:
    """With the sizes of ours."""
    from torchmil.models import ABMIL, CLAM_SB, TransMIL

    encoder = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Dropout(0.25))
    if name == "TransMIL":
        return TransMIL((width,), att_dim=128, n_heads=4, n_landmarks=32, feat_ext=encoder)
    if name == "CLAM":
        return CLAM_SB((width,), att_dim=64, gated=True, k_sample=8, feat_ext=encoder)
    return ABMIL((width,), att_dim=64, gated=True, feat_ext=encoder)


def _run(
    name: str,
    train: list[Tensor],
    y: Tensor,
    test: list[Tensor],
    batch: int,
    epochs: int,
    rate: float,
    seed: int,
) -> tuple[Tensor, float]:
    """The test bags' probabilities, and the CPU seconds of the quickest epoch."""
    torch.manual_seed(seed)
    network, seconds = _network(name, train[0].shape[1]), []
    optimizer = torch.optim.AdamW(network.parameters(), rate, weight_decay=0.1, fused=True)
    for _ in range(epochs):
        start = time.process_time()
        for rows in torch.randperm(len(train)).split(batch):
            bags = [train[i] for i in rows]
            x = bags[0][None] if len(bags) == 1 else pad_sequence(bags, batch_first=True)
            mask = torch.arange(x.shape[1]) < torch.tensor([len(bag) for bag in bags])[:, None]
            try:
                losses = network.compute_loss(y[rows], x, *[mask] * (name != "TransMIL"))[1]
            except RuntimeError:  # in version 1.0.2, CLAM's instance loss fails on some batches
                if name != "CLAM":
                    raise
                losses = {"bags": nn.functional.binary_cross_entropy_with_logits(network(x, mask), y[rows])}
            optimizer.zero_grad()
            sum(losses.values()).backward()
            optimizer.step()
        seconds.append(time.process_time() - start)
    with torch.no_grad():
        return torch.tensor([float(network.eval()(bag[None])) for bag in test]).sigmoid(), min(seconds)


if __name__ == "__main__":
    torch.save([_run(**job) for job in torch.load(sys.argv[1])], sys.argv[2])
