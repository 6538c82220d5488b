"""Time one of the main job's stages for each name read from stdin, with whichever torchmil is on the path.

It uses only names that every release has, so that `release.py` can run it on two versions in turn. Each
answer is a line with the seconds per item, and for some stages an accuracy.
"""

import sys
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score

import torchmil


def main(data: Path, scratch: Path, device: torch.device) -> None:
    corel = data / "corel1000"
    default = torchmil.Annotator(device=device).fit(corel / "images", corel / "train.csv")
    if not (scratch / "old.safetensors").exists():  # the release starts first
        default.save(scratch / "old.safetensors")
    else:
        default.save(scratch / "new.safetensors")
    test = torchmil.io.read_labels(corel / "test.csv")
    paths = [corel / "images" / name for name in test.images[::2]]
    wide = [image for image in map(torchmil.io.read_image, paths) if image.shape[2] == 384]
    batches = torch.stack(wide[:128]).to(device).split(8 if device.type == "cpu" else 64)
    cut, describe = torchmil.NCut(), torchmil.RegionFeatures("classic")
    regions = list(map(cut, batches))

    def timed(work: Callable[[], object], items: int = 1) -> list[float]:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return [(time.perf_counter() - start) / items]

    @cache
    def lung() -> list[tuple[torchmil.Bags, torch.Tensor]]:
        return [(torchmil.Bags(bags), y) for bags, y in torch.load(scratch / "lung.pt")]

    def fit_lung(learner: type) -> list[float]:
        (bags, y), (unseen, truth) = lung()
        model = learner(device=device)
        seconds = timed(lambda: model.fit(bags, y.numpy()))
        return [*seconds, roc_auc_score(truth, model.predict_proba(unseen)[:, 1].cpu())]

    models = {name: torchmil.Annotator(device=device) for name in ("msrc", "skin")}

    def fit(name: str) -> list[float]:
        return timed(lambda: models[name].fit(data / name / "images", data / name / "train.csv"))

    def masks(name: str) -> list[float]:
        some = torchmil.io.read_labels(data / name / "test.csv").paths_in(data / name / "images")[:96]
        return timed(lambda: [each.mask for each in models[name].annotate(some)], len(some))

    stages = {
        "cut": lambda: timed(lambda: list(map(cut, batches)), len(wide[:128])),
        "classic": lambda: timed(lambda: list(map(describe, batches, regions)), len(wide[:128])),
        "terms": lambda: timed(lambda: default.annotate(paths), len(paths)),
        "masks": lambda: timed(lambda: [each.mask for each in default.annotate(paths[::3])], len(paths[::3])),
        **{f"fit {name}": partial(fit, name) for name in ("msrc", "skin")},
        **{f"masks {name}": partial(masks, name) for name in ("msrc", "skin")},
        "gpmil": partial(fit_lung, torchmil.GPMIL),
        "ensemble": partial(fit_lung, torchmil.Ensemble),
    }
    print("ready", flush=True)
    for line in sys.stdin:
        print(*stages[line.strip()](), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), torch.device(sys.argv[3]))
