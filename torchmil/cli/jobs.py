"""Each command: check its arguments and outputs first, call the library, and print."""

import csv
from pathlib import Path
from typing import Any, NamedTuple

import typer
from PIL import Image

from torchmil.annotation import encode
from torchmil.annotator import Annotator
from torchmil.cli.printing import plain, print_comparison, print_json, print_scores, say
from torchmil.demo import TERMS, make_mosaics
from torchmil.errors import InputError, check_choice, listing, reraise
from torchmil.evaluation import comparison
from torchmil.evaluation.assessment import assess
from torchmil.extraction import Extractor
from torchmil.inputs import Images, Inputs, open_inputs
from torchmil.io.atomic import check_writable, write_bytes
from torchmil.io.labels import Labels, read_labels
from torchmil.loading import load
from torchmil.ranks import Ranks, join_ranks
from torchmil.registry import SEGMENTERS, build, learner_named
from torchmil.report.html_report import Report
from torchmil.report.outputs import Outputs, write_annotations
from torchmil.report.writers import text_file
from torchmil.runtime import Device, resolve_device
from torchmil.sharding import extract_to_folder


class Stages(NamedTuple):
    """The options that decide what bag an image becomes. None is an option that was not given."""

    features: str | None
    regions: int | None
    segmenter: str | None
    size: int | None
    seed: int

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        if not isinstance(inputs, Images):
            if given := [
                name for name, value in self._asdict().items() if value is not None and name != "seed"
            ]:
                raise InputError(f"{inputs.where}: already holds bags, so --{given[0]} does not apply")
            return {}
        check_choice("--segmenter", self.segmenter or "ncut", SEGMENTERS)
        settings = {"seed": self.seed} | ({"regions": self.regions} if self.regions else {})
        return {
            "segmenter": build({"name": self.segmenter or "ncut", "settings": settings}),
            "features": self.features or "classic",
            "size": self.size or 384,
        }


class Failures:
    """Reports each unreadable input as it comes, and sets the exit status once the others are saved."""

    def __init__(self, quiet: bool = False) -> None:
        self.count, self.quiet = 0, quiet

    def __call__(self, position: int, error: InputError) -> None:
        self.count += 1
        if not self.quiet:
            say(f"error: {error}")

    def finish(self) -> None:
        if self.count and not self.quiet:
            say(f"Left out {self.count} that could not be read; see above")
            raise typer.Exit(2)


def _check_outputs(outputs: list[Path | None], *used: Path | None) -> None:
    taken = {path.resolve() for path in used if path is not None}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(
                f"{path}: is also another input or output of this command, and would be replaced"
            )
        taken.add(path.resolve())
        check_writable(path)


def _labels(path: Path | None, inputs: Inputs) -> Labels:
    labels = inputs.labels if path is None else read_labels(path)
    if labels is None:
        raise InputError(f"{inputs.where}: has no labels of its own; give --labels")
    return labels


def _model(path: Path, batch_size: int | None, device: Device) -> Annotator:
    model = load(path, "cpu")
    if not isinstance(model, Annotator):  # a learner, saved on its own
        if model.classes_.ndim == 1 and len(model.classes_) == 2:
            model.classes_ = model.classes_[None]  # one term, the second class
        learner, model = model, Annotator()
        model.learner_, model.terms_, model._extractor, model._exemplars = learner, learner.terms_, None, []
    return model.set_params(batch_size=batch_size, progress=True).to(device)


def fit(
    images: Path,
    table: Path | None,
    out: Path,
    learner: str,
    stages: Stages,
    groups: str | None,
    batch_size: int | None,
    device: str,
) -> None:
    _check_outputs([out], images, table)
    model = learner_named(learner).set_params(seed=stages.seed)
    inputs = open_inputs([images])
    labels, failures = _labels(table, inputs), Failures()
    annotator = Annotator(
        **stages.arguments(inputs),
        learner=model,
        batch_size=batch_size,
        device=device,
        seed=stages.seed,
        progress=True,
    )
    annotator.fit(inputs, labels, groups=labels.column(groups) if groups else None, on_error=failures)
    annotator.save(out)
    kind = "images" if isinstance(inputs, Images) else "bags"
    print(
        plain(f"Learned {listing(labels.terms, 30)} from {len(labels) - failures.count} {kind}; wrote {out}")
    )
    failures.finish()


def annotate(model: Path, images: list[Path], outputs: Outputs, batch_size: int | None, device: str) -> None:
    path = outputs.predictions
    if path is not None and path.suffix.lower() not in (".csv", ".jsonl", ""):
        raise InputError(f"{path}: --out must end in .csv or .jsonl")
    _check_outputs([path, outputs.instances, outputs.report], model, *images)
    if outputs.overlays:
        check_writable(outputs.overlays, folder=True)
        if any(folder.resolve() in outputs.overlays.resolve().parents for folder in images):
            say(
                f"warning: {outputs.overlays} lies among the images, so later runs will read the overlays too"
            )
    with join_ranks(device) as ranks:
        inputs, failures = open_inputs(images), Failures(quiet=ranks.rank > 0)
        annotator = _model(model, batch_size, ranks.device)
        done = write_annotations(annotator, inputs, outputs, ranks, failures if len(inputs) > 1 else reraise)
    if ranks.rank == 0 and (written := [str(path) for path in vars(outputs).values() if path]):
        say(f"Annotated {done} of {len(inputs)}; wrote {', '.join(written)}")
    failures.finish()


def evaluate(
    model: Path,
    images: Path,
    table: Path | None,
    masks: tuple[Path, Path] | None,
    as_json: bool,
    report: Path | None,
    batch_size: int | None,
    device: str,
) -> None:
    _check_outputs([report], model, images, table)
    inputs, failures = open_inputs([images]), Failures()
    labels, annotator = _labels(table, inputs), _model(model, batch_size, device)
    page = Report(annotator)
    scores = assess(annotator, inputs, labels, masks, failures, page.add if report else None)
    (print_json if as_json else print_scores)(scores)
    if report:
        page.write(report)
    failures.finish()


def extract(images: Path, out: Path, stages: Stages, batch_size: int | None, device: str) -> None:
    check_writable(out, folder=True)
    inputs = open_inputs([images])
    if not isinstance(inputs, Images):
        raise InputError(f"{images}: already holds bags; extract takes images")
    with join_ranks(device) as ranks:
        extractor = Extractor(**stages.arguments(inputs)).place(ranks.device, batch_size)
        failures = Failures(quiet=ranks.rank > 0)
        total, reused = extract_to_folder(inputs, extractor, out, ranks, failures, True)
    if ranks.rank == 0:
        print(plain(f"{out} holds {total} bags: {total - reused} extracted now, {reused} already there"))
    failures.finish()


def compare(
    images: Path,
    table: Path | None,
    features: list[str],
    learners: list[str],
    folds: int,
    groups: str | None,
    stages: Stages,
    as_json: bool,
    device: str,
) -> None:
    inputs, failures = open_inputs([images]), Failures()
    labels = _labels(table, inputs)
    rows = comparison.compare(
        inputs,
        labels,
        **{**stages.arguments(inputs), "features": features},
        learners=learners,
        groups=labels.column(groups) if groups else None,
        folds=folds,
        device=device,
        seed=stages.seed,
        on_error=failures,
        progress=True,
    )
    (print_json if as_json else print_comparison)(rows)
    failures.finish()


def demo(out: Path, device: str, seed: int) -> None:
    check_writable(out, folder=True)
    ranks = Ranks(resolve_device(device))
    print("These images are composed: mosaics of the photographs that scikit-image ships.")
    print("Training sees each mosaic's terms but no outline; the test mosaics share no pixel with it.\n")
    train, test = (_write_mosaics(out, name, count, seed) for name, count in (("train", 120), ("test", 24)))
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


def _write_mosaics(out: Path, split: str, count: int, seed: int) -> Inputs:
    """As files, so that the other commands can be tried on them."""
    mosaics = make_mosaics(count, unseen=split == "test", seed=seed)
    names = [f"{split}_{i:03}.jpg" for i in range(count)]
    for name, image, mask in zip(names, mosaics.images, mosaics.masks):
        write_bytes(out / split / name, encode(Image.fromarray(image), "JPEG", quality=92))
        if split == "test":
            write_bytes(
                (out / "masks" / name).with_suffix(".png"),
                encode(Image.fromarray(mask.astype("uint8") + 1), "PNG"),
            )
    tables = {
        f"{split}.csv": [("image", "terms"), *zip(names, map(";".join, mosaics.terms))],
        "mask_values.csv": [("value", "term"), *enumerate(TERMS, 1)],
    }
    for name, rows in tables.items():
        with text_file(out / name) as file:
            csv.writer(file, lineterminator="\n").writerows(rows)  # type: ignore[arg-type]
    return Images([out / split / name for name in names], names, out / split)
