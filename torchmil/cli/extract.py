"""``torchmil extract``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import CutOptions, Device, Features, InputOptions, Seed
from torchmil.cli.printing import plain
from torchmil.errors import InputError, check_choice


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
    from torchmil.cli.opening import stage_settings, warn_of_no_effect
    from torchmil.cli.outputs import Failures
    from torchmil.cli.tables import open_unlabelled
    from torchmil.extraction import Stages
    from torchmil.io import check_writable
    from torchmil.jobs.extract import FORMATS, extract_to_folder
    from torchmil.runtime.ranks import join_ranks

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
