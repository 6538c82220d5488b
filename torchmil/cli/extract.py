"""``torchmil extract``, and its ``preview``."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import CutOptions, Device, Features, InputOptions, Seed
from torchmil.cli.printing import plain, say
from torchmil.core.errors import InputError, check_choice


def extract(
    options: InputOptions,
    cut: CutOptions,
    out: Annotated[Path, Option(help="The folder for the bags.")],
    features: Features = None,
    kind: Annotated[
        str, Option("--format", help="shards; or for slides, h5 (as TRIDENT writes it), clam or stamp.")
    ] = "shards",
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Cut and describe images once, for the other commands to reuse. Resumes, and runs under torchrun."""
    from torchmil.cli.extracting import FORMATS, extract_to_folder
    from torchmil.cli.opening import open_unlabelled, stage_settings, warn_of_no_effect
    from torchmil.cli.outputs import Failures
    from torchmil.core.ranks import join_ranks
    from torchmil.extraction.stages import Stages
    from torchmil.io import check_writable

    check_choice("--format", kind, FORMATS)
    check_writable(out, folder=True)
    inputs = open_unlabelled(options)
    if not inputs.has_pixels:
        raise InputError(f"{inputs.where}: already holds bags, which the other commands take as they are")
    stages = Stages(**stage_settings(inputs, options, cut, seed, features))
    if kind != "shards" and stages.tiling is None:
        raise InputError(f"--format {kind} is for slides, and needs --mpp")
    if seed and stages.tiling is not None:
        warn_of_no_effect(["--seed"], "with --mpp, since tiles lie on a grid")
    with join_ranks(device) as ranks:
        inputs = inputs.tiled(stages.tiling)
        extractor = inputs.new_extractor(stages._replace(device=ranks.device), range(len(inputs)))
        inputs = inputs.through(extractor, progress=ranks.rank == 0)
        failures = Failures(quiet=ranks.rank > 0)
        total, reused = extract_to_folder(inputs, out, ranks, failures, kind)
    if ranks.rank == 0:
        print(plain(f"{out} holds {total} bags: {total - reused} extracted now, {reused} already there"))
    failures.finish()


def preview(
    options: InputOptions,
    out: Annotated[Path, Option(help="A folder for a picture of each slide, and its tissue's outlines.")],
) -> None:
    """Show which tissue of each slide will be used, before a long extraction."""
    from torchmil.cli.extracting import write_previews
    from torchmil.cli.opening import asked_tiling, open_unlabelled
    from torchmil.cli.outputs import Failures, check_apart
    from torchmil.inputs.slides import Slides
    from torchmil.report.outputs import ScoreTable, as_text

    check_apart(out, options.images)
    inputs = open_unlabelled(options)
    tiling = asked_tiling(inputs, options)
    if tiling is None:
        raise InputError("preview needs slides and --mpp, the scale to cut tiles at, such as --mpp 0.5")
    failures = Failures()
    table = ScoreTable(sys.stdout, ["image", "tiles", "tissue_mm2", "left_out"], [])
    for each in write_previews(Slides(inputs, tiling), out, failures):
        table.add([as_text(each.name), each.tiles, f"{each.mm2:.4g}", f"{each.dropped_share:.2f}"])
    say(f"Wrote {out}: green is kept, and orange is left out. Edit the outlines there for --tissue")
    failures.finish()
