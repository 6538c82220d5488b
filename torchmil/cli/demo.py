"""``torchmil demo``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import Device, Seed
from torchmil.cli.printing import plain, print_scores
from torchmil.core.errors import reraise

_MOSAICS = {"train": 120, "test": 24}
_SLIDES = {"train": 16, "test": 6}


def demo(
    out: Annotated[Path, Option(help="Where to write the results.")] = Path("torchmil-demo"),
    slides: Annotated[bool, Option("--slides", help="Use composed whole slides instead.")] = False,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Train and test on composed mosaics, with no download."""
    from torchmil.annotator.estimator import Annotator
    from torchmil.cli.annotating import Outputs, write_annotations
    from torchmil.core.devices import resolve_device
    from torchmil.core.ranks import Ranks
    from torchmil.demo import write_mosaics, write_slides
    from torchmil.evaluation.assessment import assess
    from torchmil.inputs.images import Images
    from torchmil.io import check_writable, read_labels
    from torchmil.io.files import check_own, writing_own
    from torchmil.io.slides.tiling import Tiling
    from torchmil.report import Report

    check_writable(out, folder=True)
    names = (
        "model.safetensors",
        "report.html",
        "predictions.csv",
        "train.csv",
        "test.csv",
        "mask_values.csv",
    )
    check_own(out / name for name in names)
    annotator = Annotator(device=device, seed=seed, progress=True)
    outputs = Outputs(out / "predictions.csv", overlays=out / "overlays")
    ranks = Ranks(resolve_device(device))
    if slides:
        print(
            "These slides are composed: drawings in the colours of H&E, on glass, from two imagined scanners."
        )
        print("Training sees whether a slide has a lesion, but no outline.\n")
        files = [write_slides(out, split, count, seed) for split, count in _SLIDES.items()]
        annotator.set_params(tiling=Tiling(0.5, 112))
        outputs.outlines = out / "outlines"
        masks = None
        hint = f"Pan and zoom in {out / 'report.html'}; the outlines for QuPath are in {outputs.outlines}"
    else:
        print("These images are composed: mosaics of the photographs that scikit-image ships.")
        print("Training sees each mosaic's terms but no outline; the test mosaics share no pixel with it.\n")
        files = [write_mosaics(out, split, count, seed) for split, count in _MOSAICS.items()]
        masks = (out / "masks", out / "mask_values.csv")
        hint = f"See which region earned each term: {outputs.overlays} and {out / 'report.html'}"
    train, test = (Images(paths, [path.name for path in paths], paths[0].parent) for paths in files)
    annotator.fit(train, out / "train.csv")
    with writing_own(out / "model.safetensors") as path:
        annotator.save(path)
    page = Report(annotator, f"torchmil demo: composed {'slides' if slides else 'mosaics'}")
    print_scores(
        assess(annotator, test, read_labels(out / "test.csv"), masks, None, page.add, observes_masks=True)
    )
    with writing_own(out / "report.html") as path:
        page.write(path)
    with writing_own(out / "predictions.csv"):
        write_annotations(annotator, test, outputs, ranks, reraise)
    print("\n" + plain(hint))
