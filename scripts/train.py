"""Tune an encoder end to end, through region pooling and the GP's ELBO.

    python scripts/train.py IMAGES --labels train.csv --encoder timm:resnet18.a1_in1k
    torchrun --nproc-per-node 4 scripts/train.py IMAGES --labels train.csv

Run it again with the same --checkpoint to resume. At the end, the default learner and the masks are fitted
on the tuned encoder's features, and written as an ordinary model file. It is meant to be copied and changed.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from torchmil import Annotator, Bags, InputError, NCut, RegionFeatures, local_device
from torchmil.evaluation import score_terms
from torchmil.functional import kmeans
from torchmil.io import atomic_path, check_writable, read_image, read_labels
from torchmil.nn import BagELBO, InstanceGP, PlainSequential, SoftmaxBagLikelihood

WIDTH, INDUCING = 64, 64  # of the GP's input, and its inducing points


class LabelledImages(Dataset):
    """Square uint8 images, so that they stack, and their rows of labels."""

    def __init__(self, folder: Path, table: Path, size: int, terms: list[str] | None = None) -> None:
        labels = read_labels(table)
        self.paths, self.size, self.terms = labels.paths_in(folder), size, terms or labels.terms
        self.targets = torch.from_numpy(labels.matrix_for(self.terms))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = read_image(self.paths[index], self.size)[None]
        image = F.interpolate(image, (self.size, self.size), mode="bilinear", antialias=True)
        return image[0], self.targets[index]


def small_encoder() -> nn.Module:
    """Needs no download."""
    layers: list[nn.Module] = []
    for before, after in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.GroupNorm(8, after), nn.GELU()]
    return PlainSequential(*layers)


class Model(nn.Module):
    """Regions, an encoder pooled over them, and a GP over the regions. ``forward`` gives the loss."""

    def __init__(
        self, encoder: str | None, regions: int, first_images: Tensor, terms: int, num_bags: int
    ) -> None:
        super().__init__()
        self.cut, self.num_bags = NCut(regions), num_bags
        self.features = (
            RegionFeatures(encoder or small_encoder()).requires_grad_().to(first_images.device).eval()
        )
        with torch.no_grad():
            instances = self.features(first_images, self.cut(first_images)).instances
            self.neck = nn.Sequential(nn.Linear(instances.shape[1], WIDTH), nn.LayerNorm(WIDTH))
            points = self.neck.to(instances.device)(instances)
        points = points.repeat(-(-INDUCING // len(points)), 1)
        self.gp = InstanceGP(kmeans(points + 0.01 * torch.randn_like(points), INDUCING), terms)
        self.likelihood = SoftmaxBagLikelihood(0.5, size_correction=True)

    def embed(self, images: Tensor) -> Bags:
        bags = self.features(images, self.cut(images))
        return bags.with_instances(self.neck(bags.instances))

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        bags = self.embed(images)
        elbo = BagELBO(self.likelihood, self.gp, self.num_bags, beta=0.1)
        return -elbo(self.gp(bags.instances), targets, sizes=bags.sizes)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        bags = self.embed(images)
        return SoftmaxBagLikelihood(0.5, size_correction=True, samples=64)(
            self.gp(bags.instances), sizes=bags.sizes
        ).probs


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument(
        "--validation", type=Path, help="labels of other images in the folder, scored after each epoch"
    )
    parser.add_argument(
        "--encoder", help="a backbone such as timm:resnet18.a1_in1k; by default a small new network"
    )
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--out", type=Path, help="the model file; by default named like the checkpoint")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16, help="per process")
    parser.add_argument(
        "--learning-rate", type=float, help="the encoder's; 1e-4 if it is pretrained, else 1e-3"
    )
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--regions", type=int, default=10)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


def train(options: argparse.Namespace, device: torch.device, rank: int, world: int) -> None:
    out = options.out or options.checkpoint.with_name(f"{options.checkpoint.stem}.model.safetensors")
    check_writable(options.checkpoint)
    check_writable(out)
    data = LabelledImages(options.images, options.labels, options.size)
    held_out = options.validation and LabelledImages(
        options.images, options.validation, options.size, data.terms
    )
    sampler = DistributedSampler(data, world, rank, seed=options.seed)
    loader = DataLoader(
        data,
        options.batch_size,
        sampler=sampler,
        num_workers=options.workers,
        pin_memory=device.type == "cuda",
    )

    torch.manual_seed(options.seed)
    first_images = next(iter(DataLoader(data, 32, shuffle=True)))[0].to(device)
    model = Model(options.encoder, options.regions, first_images, len(data.terms), len(data))
    rates = {
        "features": options.learning_rate or (1e-4 if options.encoder else 1e-3),
        "neck": 1e-3,
        "gp": 0.03,
    }
    optimizer = torch.optim.Adam(
        {"params": getattr(model, name).parameters(), "lr": lr} for name, lr in rates.items()
    )
    half = (
        torch.float16 if device.type == "cuda" and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
    )
    scaler = torch.amp.GradScaler(device.type, enabled=half == torch.float16)
    parts, done = {"model": model, "optimizer": optimizer, "scaler": scaler}, 0
    if options.checkpoint.exists():
        # On the host: Adam keeps its step counts there, and would otherwise read each back at every step.
        saved = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
        if (saved["terms"], saved["encoder"]) != (data.terms, options.encoder):
            raise InputError(f"{options.checkpoint}: was trained with other terms or another encoder")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["epoch"]
    # Backbones may hold parameters that a feature map never uses, such as a mask token.
    step = (
        DistributedDataParallel(model, find_unused_parameters=bool(options.encoder)) if world > 1 else model
    )

    for epoch in range(done, options.epochs):
        sampler.set_epoch(epoch)
        # So that a resumed run draws what an unbroken one would.
        torch.manual_seed(hash((options.seed, epoch, rank)) % 2**32)
        total = torch.zeros((), device=device)
        for images, targets in loader:
            with torch.autocast(device.type, half, enabled=device.type == "cuda"):
                loss = step(images.to(device, non_blocking=True), targets.to(device, non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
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
                    {**state, "epoch": epoch + 1, "terms": data.terms, "encoder": options.encoder}, file
                )
            if held_out:
                found = torch.cat(
                    [model.predict(x.to(device)).cpu() for x, _ in DataLoader(held_out, options.batch_size)]
                )
                scores = score_terms(held_out.targets.numpy(), found.numpy(), data.terms)
                print(f"validation MAP {scores['map']}", flush=True)
    if rank == 0:
        annotator = Annotator(
            model.cut, model.features.requires_grad_(False), size=options.size, device=device
        )
        annotator.fit(options.images, options.labels).save(out)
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
