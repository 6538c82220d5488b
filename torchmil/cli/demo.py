"""``torchmil demo``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    Device,
    Seed,
)
from torchmil.cli.printing import plain, print_scores
from torchmil.errors import reraise


def demo(
    out: Annotated[Path, Option(help="Where to write the results.")] = Path("torchmil-demo"),
    slides: Annotated[bool, Option("--slides", help="Use composed whole slides instead.")] = False,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Train and test on composed mosaics, with no download."""
    from torchmil.annotator import Annotator
    from torchmil.cli.demo_slides import demo_slides
    from torchmil.cli.mosaics import write_mosaics
    from torchmil.evaluation.assessment import assess
    from torchmil.io import check_writable, read_labels
    from torchmil.report import Report
    from torchmil.report.outputs import Outputs, write_annotations
    from torchmil.runtime import resolve_device
    from torchmil.runtime.ranks import Ranks

    check_writable(out, folder=True)
    ranks = Ranks(resolve_device(device))
    if slides:
        demo_slides(out, ranks, seed)
        return
    print("These images are composed: mosaics of the photographs that scikit-image ships.")
    print("Training sees each mosaic's terms but no outline; the test mosaics share no pixel with it.\n")
    train, test = (write_mosaics(out, name, count, seed) for name, count in (("train", 120), ("test", 24)))
    annotator = Annotator(device=device, seed=seed, progress=True).fit(train, read_labels(out / "train.csv"))
    annotator.save(out / "model.safetensors")
    page = Report(annotator, "torchmil demo: composed mosaics")
    masks = (out / "masks", out / "mask_values.csv")
    print_scores(assess(annotator, test, read_labels(out / "test.csv"), masks, None, page.add))
    page.write(out / "report.html")
    write_annotations(
        annotator, test, Outputs(out / "predictions.csv", overlays=out / "overlays"), ranks, reraise
    )
    print()
    print(plain(f"See which region earned each term: {out / 'overlays'} and {out / 'report.html'}"))
