"""What the commands share: their stages, labels, models, outputs and failures."""

import shlex
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import typer

from torchmil.annotator import Annotator, load
from torchmil.cli.printing import say
from torchmil.errors import InputError, check_choice, listing
from torchmil.inputs import Inputs, bag_by, open_inputs, skip_missing
from torchmil.inputs.cohorts import MergedBags
from torchmil.io.atomic import check_writable
from torchmil.io.bags.shards import EXTRACTOR_FILE, is_shard_folder
from torchmil.io.labels import Labels, add_slide_columns, read_labels, read_slides
from torchmil.io.model_files import read_file
from torchmil.persistence import Model
from torchmil.runtime import Device
from torchmil.segmentation import SEGMENTERS
from torchmil.segmentation.ncut import default_cut
from torchmil.slides.tiling import Tiling


class Stages(NamedTuple):
    """The options that decide what bag an image becomes. None is an option that was not given."""

    features: str | None
    regions: int | None
    segmenter: str | None
    size: int | None
    seed: int
    affinity: str | None = None

    def resuming(self, folder: Path) -> "Stages":
        """A folder of bags that were cut on colour, as the first release's all were, goes on that way."""
        if self.affinity or not is_shard_folder(folder):
            return self
        stored = read_file(folder / EXTRACTOR_FILE, "extractor")[0]["extractor"].get("segmenter") or {}
        on_colour = stored.get("name") == "ncut" and "affinity" not in stored["settings"]
        return self._replace(affinity="colour") if on_colour and self.segmenter != "jseg" else self

    def arguments(self, inputs: Inputs, tiling: Tiling | None = None) -> dict[str, Any]:
        if tiling is not None:
            if given := [
                name for name in ("regions", "segmenter", "affinity", "size") if getattr(self, name)
            ]:
                raise InputError(f"with --mpp, tiles are the instances, so --{given[0]} does not apply")
            return {"tiling": tiling, "features": self.features or "classic"}
        if not inputs.has_pixels:
            if given := [
                name for name, value in self._asdict().items() if value is not None and name != "seed"
            ]:
                raise InputError(f"{inputs.where}: already holds bags, so --{given[0]} does not apply")
            return {}
        check_choice("--segmenter", self.segmenter or "ncut", SEGMENTERS)
        settings = {"seed": self.seed} | ({"regions": self.regions} if self.regions else {})
        if self.segmenter == "jseg" and self.affinity:
            raise InputError("--affinity applies to ncut, and not to jseg")
        # --segmenter and --regions name a cut, and go on meaning the one that they were released with.
        affinity = self.affinity or ("colour" if self.segmenter or self.regions else "features")
        check_choice("--affinity", affinity, ("colour", "features"))
        plain = affinity == "colour"
        return {
            "segmenter": SEGMENTERS[self.segmenter or "ncut"](**settings)
            if plain
            else default_cut(**settings),
            "features": self.features or "classic",
            "size": self.size or 384,
        }


class TableOptions(NamedTuple):
    """The options that say how to read a table, and how its rows become bags."""

    labels: Path | None = None
    label_column: list[str] | None = None
    image_column: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    slides: Path | None = None
    join_on: str | None = None
    bag_by: str | None = None
    skip_missing: bool = False

    def refuse(self, names: Sequence[str], needed: str) -> None:
        """An option that would do nothing is a mistake."""
        for name in names:
            if getattr(self, name):
                raise InputError(f"--{name.replace('_', '-')} needs {needed}")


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


def check_outputs(outputs: list[Path | None], *used: Path | None) -> None:
    taken = {path.resolve() for path in used if path is not None}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(
                f"{path}: is also another input or output of this command, and would be replaced"
            )
        taken.add(path.resolve())
        check_writable(path)


def open_labelled(images: Path, table: TableOptions) -> tuple[Inputs, Labels]:
    """The inputs and their labels, ready to fit or to score."""
    inputs = open_inputs([images])
    if table.labels is not None:
        labels = read_labels(
            table.labels,
            columns=table.label_column or None,
            image_column=table.image_column,
            encoding=table.encoding,
            sheet=table.sheet,
            slides=table.slides,
            join_on=table.join_on,
        )
    elif inputs.labels is None:
        raise InputError(f"{inputs.where}: has no labels of its own; give --labels")
    elif table.slides is None:
        table.refuse(["label_column", "image_column", "encoding", "sheet", "join_on"], "a table as --labels")
        labels = inputs.labels
    else:
        table.refuse(["label_column", "join_on"], "a table as --labels")
        labels = add_slide_columns(inputs.labels, _read_slides(table.slides, table))
    return _arrange(inputs, labels, table)


def open_unlabelled(images: Sequence[Path], table: TableOptions) -> Inputs:
    """The inputs to annotate: each file, or with ``--slides`` and ``--bag-by`` each patient."""
    inputs = open_inputs(images)
    if table.slides is None:
        table.refuse(["bag_by", "image_column", "encoding", "sheet", "skip_missing"], "--slides TABLE")
        return inputs
    if table.bag_by is None:
        raise InputError("--slides needs --bag-by COLUMN, to say which files make one bag")
    slides = _read_slides(table.slides, table)
    patients, _ = _arrange(inputs, slides, table)
    assert isinstance(patients, MergedBags)
    if unlisted := sorted(set(range(len(inputs))).difference(*patients.members)):
        warnings.warn(
            f"{table.slides}: has no row for {len(unlisted)} of the inputs, which are left out: "
            f"{listing(inputs.names[i] for i in unlisted)}",
            stacklevel=2,
        )
    return patients


def _read_slides(path: Path, table: TableOptions) -> Labels:
    return read_slides(path, image_column=table.image_column, encoding=table.encoding, sheet=table.sheet)


def _arrange(inputs: Inputs, labels: Labels, table: TableOptions) -> tuple[Inputs, Labels]:
    if table.skip_missing:
        labels = skip_missing(inputs, labels)
    return (inputs, labels) if table.bag_by is None else bag_by(inputs, labels, table.bag_by)


def warn_of_patients(labels: Labels, groups: str | None) -> None:
    """Folds that split a patient's images make a model look better than it is."""
    if groups is None and (found := labels.patient_columns()):
        warnings.warn(
            f"{labels.path or 'the labels'}: several images share a value of {found[0]!r}, and folds that "
            f"split them flatter the model; keep them together with --groups {shlex.quote(found[0])}",
            stacklevel=2,
        )


def open_model(path: Path, batch_size: int | None, device: Device) -> Annotator:
    model = load(path, "cpu")
    if not isinstance(model, Annotator):  # a learner, saved on its own
        model = Annotator.from_model(Model(model, model.terms_))
    return model.set_params(batch_size=batch_size, progress=True).to(device)
