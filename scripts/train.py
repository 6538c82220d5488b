"""Fine-tune a backbone end to end, through the loss on its cells and through the learner.

    python scripts/train.py IMAGES --labels train.csv --encoder timm:resnet18.a1_in1k
    torchrun --nproc-per-node 4 scripts/train.py IMAGES --labels train.csv

It fits the default model, tunes that with augmentation, and writes an ordinary model file with masks. Run it
again with the same --checkpoint to resume. It is meant to be copied and changed.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import kornia.augmentation as K
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from torchmil import (
    GPMIL,
    Annotator,
    AttentionMIL,
    Ensemble,
    FineTuning,
    InputError,
    Labels,
    LinearProbe,
    NCut,
    local_device,
)
from torchmil.io import atomic_path, check_writable, read_image, read_labels
from torchmil.nn import PlainSequential

HELD_OUT = 0.2  # of the images, unless --validation names others
HEAD_RATE = 1e-3
LEARNERS = {"ensemble": Ensemble, "gpmil": GPMIL, "attention-mil": AttentionMIL, "linear-probe": LinearProbe}


class LabelledImages(Dataset):
    """Square uint8 images, so that they stack, and their rows of labels."""

    def __init__(self, folder: Path, labels: Labels, size: int, terms: list[str]) -> None:
        self.paths = labels.paths_in(folder)
        self.size = size
        self.targets = torch.from_numpy(labels.matrix_for(terms))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = read_image(self.paths[index], self.size)[None]
        image = F.interpolate(image, (self.size, self.size), mode="bilinear", antialias=True)
        return image[0], self.targets[index]


def augmentation(size: int) -> nn.Module:
    """The crops are mild, since one that cuts off a small finding makes its label wrong."""
    return nn.Sequential(
        K.RandomHorizontalFlip(),
        K.RandomResizedCrop((size, size), scale=(0.75, 1.0), ratio=(0.85, 1.18)),
        K.ColorJitter(brightness=0.2, contrast=0.2, p=0.8),
    )


def small_encoder() -> nn.Module:
    """Needs no download."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(8, after), nn.GELU()]
    return PlainSequential(*layers)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument(
        "--validation", type=Path, help="labels of other images in the folder, which calibrate the model"
    )
    parser.add_argument("--groups", help="a column of the labels whose groups are kept whole")
    parser.add_argument(
        "--encoder", help="a backbone such as timm:resnet18.a1_in1k; by default a small new network"
    )
    parser.add_argument("--learner", choices=LEARNERS, default="ensemble")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--out", type=Path, help="the model file; by default named like the checkpoint")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16, help="per process")
    parser.add_argument("--learning-rate", type=float, default=1e-4, help="the encoder's")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--regions", type=int, default=16)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def split(options: argparse.Namespace) -> tuple[Labels, Labels]:
    """The labels to tune on, and those that the network must never see."""
    labels = read_labels(options.labels)
    if options.validation:
        return labels, read_labels(options.validation)
    return labels.hold_out(HELD_OUT, options.groups and labels.column(options.groups), options.seed)


def train(options: argparse.Namespace, device: torch.device, rank: int, world: int) -> None:
    out = options.out or options.checkpoint.with_name(f"{options.checkpoint.stem}.model.safetensors")
    check_writable(options.checkpoint)
    check_writable(out)
    labels, held_out = split(options)
    groups = options.groups and labels.column(options.groups)

    torch.manual_seed(options.seed)
    cut = NCut(options.regions, affinity="features", seed=options.seed)
    start = Annotator(
        cut,
        options.encoder or small_encoder(),
        LEARNERS[options.learner](seed=options.seed),
        size=options.size,
        device=device,
        seed=options.seed,
    )
    model = FineTuning(start.fit(options.images, labels, groups=groups))

    data = LabelledImages(options.images, labels, options.size, start.terms_)
    sampler = DistributedSampler(data, world, rank, seed=options.seed)
    loader = DataLoader(
        data,
        options.batch_size,
        sampler=sampler,
        num_workers=options.workers,
        pin_memory=device.type == "cuda",
    )
    augment = augmentation(options.size)
    rates = {"features": options.learning_rate, "head": HEAD_RATE}
    optimizer = torch.optim.AdamW(
        {"params": getattr(model, name).parameters(), "lr": rate} for name, rate in rates.items()
    )
    half = (
        torch.float16 if device.type == "cuda" and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
    )
    scaler = torch.amp.GradScaler(device.type, enabled=half == torch.float16)
    tuned = nn.ModuleDict({"features": model.features, "head": model.head, "encoder": model.vote.encoder})
    parts, done = {"model": tuned, "optimizer": optimizer, "scaler": scaler}, 0
    if options.checkpoint.exists():
        # On the host: Adam keeps its step counts there, and would otherwise read each back at every step.
        saved = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
        if (saved["terms"], saved["encoder"]) != (start.terms_, options.encoder):
            raise InputError(f"{options.checkpoint}: was trained with other terms or another encoder")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["epoch"]
    # Backbones may hold parameters that a feature map never uses, such as a mask token.
    step = DistributedDataParallel(model, find_unused_parameters=True) if world > 1 else model

    for epoch in range(done, options.epochs):
        sampler.set_epoch(epoch)
        # So that a resumed run draws what an unbroken one would.
        torch.manual_seed(hash((options.seed, epoch, rank)) % 2**32)
        total = torch.zeros((), device=device)
        for group, rate in zip(optimizer.param_groups, rates.values()):
            group["lr"] = rate * (1 - epoch / options.epochs)
        for images, targets in loader:
            images = augment(images.to(device, non_blocking=True) / 255).clamp(0, 1)
            with torch.autocast(device.type, half, enabled=device.type == "cuda"):
                loss = step(images, targets.to(device, non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            scaler.step(optimizer)
            scaler.update()
            total += loss.detach()
        if world > 1:
            dist.all_reduce(total)
        if rank == 0:
            print(f"epoch {epoch + 1} loss {total.item() / world / len(loader):.4f}", flush=True)
            state = {name: part.state_dict() for name, part in parts.items()}
            with atomic_path(options.checkpoint) as partial, partial.open("wb") as file:
                torch.save(
                    {**state, "epoch": epoch + 1, "terms": start.terms_, "encoder": options.encoder}, file
                )
    if rank == 0:
        model.finish(options.images, labels, held_out, groups=groups).save(out)
        print(f"wrote {out}")


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    try:
        device = local_device(options.device)
        if world > 1:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        train(options, device, rank, world)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
