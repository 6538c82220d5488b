"""Time one of the main job's stages for each name read from stdin, with whichever torchmil is on the path.

It uses only names that every release has, so that `release.py` can run it on two versions in turn.
"""

import sys
import time
from pathlib import Path

import torch

import torchmil


def main(data: Path, model: Path, device: torch.device) -> None:
    default, msrc = (
        torchmil.Annotator(device=device).fit(data / "images", data / "train.csv"),
        data.parent / "msrc",
    )
    if not model.exists():
        default.save(model)
    annotator = torchmil.load(model, device)
    paths = [data / "images" / name for name in torchmil.io.read_labels(data / "test.csv").images[::2]]
    wide = [image for image in map(torchmil.io.read_image, paths) if image.shape[2] == 384]
    batches = torch.stack(wide[:128]).to(device).split(8 if device.type == "cpu" else 64)
    cut, describe = torchmil.NCut(), torchmil.RegionFeatures("classic")
    regions = list(map(cut, batches))
    stages = {
        "cut": lambda: sum(len(cut(batch)) for batch in batches),
        "classic": lambda: sum(len(describe(*pair)) for pair in zip(batches, regions)),
        "annotate": lambda: len(annotator.annotate(paths)),
        "default": lambda: len(default.annotate(paths)),
        "fit": lambda: bool(torchmil.Annotator(device=device).fit(msrc / "images", msrc / "train.csv")),
    }
    print("ready", flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        images = stages[line.strip()]()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        print((time.perf_counter() - start) / images, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), torch.device(sys.argv[3]))
