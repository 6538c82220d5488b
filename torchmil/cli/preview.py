"""``torchmil preview``."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import InputOptions
from torchmil.cli.printing import say
from torchmil.errors import InputError


def preview(
    options: InputOptions,
    out: Annotated[Path, Option(help="A folder for a picture of each slide, and its tissue's outlines.")],
) -> None:
    """Show which tissue of each slide will be used, before a long extraction."""
    from torchmil.cli.opening import asked_tiling
    from torchmil.cli.outputs import Failures, check_apart
    from torchmil.cli.tables import open_unlabelled
    from torchmil.jobs.preview import write_previews
    from torchmil.report.writers import ScoreTable, as_text
    from torchmil.sources.slides import Slides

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
