"""``torchmil demo --slides``."""

import csv
from pathlib import Path

from torchmil.annotator import Annotator
from torchmil.cli.printing import plain, print_scores
from torchmil.demo import make_slides
from torchmil.errors import reraise
from torchmil.evaluation.assessment import assess
from torchmil.inputs import Images
from torchmil.io import read_labels
from torchmil.report import Report
from torchmil.report.outputs import Outputs, write_annotations
from torchmil.report.writers import text_file
from torchmil.runtime.ranks import Ranks
from torchmil.slides.tiling import Tiling


def write_slides(out: Path, split: str, count: int, seed: int) -> Images:
    paths, terms = make_slides(out / split, count, unseen=split == "test", seed=seed)
    names = [path.name for path in paths]
    with text_file(out / f"{split}.csv") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("image", "terms"), *zip(names, map(";".join, terms))]
        )
    return Images(paths, names, out / split)


def demo_slides(out: Path, ranks: Ranks, seed: int) -> None:
    print("These slides are composed: drawings in the colours of H&E, on glass, from two imagined scanners.")
    print("Training sees whether a slide has a lesion, but no outline.\n")
    train, test = (write_slides(out, name, count, seed) for name, count in (("train", 16), ("test", 6)))
    annotator = Annotator(tiling=Tiling(0.5, 112), device=ranks.device, seed=seed, progress=True)
    annotator.fit(train, read_labels(out / "train.csv")).save(out / "model.safetensors")
    page = Report(annotator, "torchmil demo: composed slides")
    print_scores(assess(annotator, test, read_labels(out / "test.csv"), None, None, page.add))
    page.write(out / "report.html")
    outputs = Outputs(
        out / "predictions.csv",
        overlays=out / "overlays",
        outlines=out / "outlines",
    )
    write_annotations(annotator, test, outputs, ranks, reraise)
    print()
    print(plain(f"Pan and zoom in {out / 'report.html'}; the outlines for QuPath are in {out / 'outlines'}"))
