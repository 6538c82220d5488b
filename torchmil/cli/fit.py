"""``torchmil fit``."""

from pathlib import Path
from typing import Annotated

from typer import Option

from torchmil.cli.options import (
    BatchSize,
    Device,
    Features,
    Groups,
    Images,
    LabelTable,
    Regions,
    Seed,
    Segmenter,
    Size,
)
from torchmil.cli.printing import plain
from torchmil.errors import listing
from torchmil.learners import LEARNERS


def fit(
    images: Images,
    labels: LabelTable = None,
    out: Annotated[Path, Option(help="The model file to write.")] = Path("model.safetensors"),
    learner: Annotated[str, Option(help=f"{', '.join(LEARNERS)}.")] = "ensemble",
    features: Features = None,
    regions: Regions = None,
    segmenter: Segmenter = None,
    size: Size = None,
    groups: Groups = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    seed: Seed = 0,
) -> None:
    """Learn from images and their terms."""
    from torchmil.annotator import Annotator
    from torchmil.cli.common import Failures, Stages, check_outputs, open_labels
    from torchmil.inputs import open_inputs
    from torchmil.learners import learner_named

    stages = Stages(features, regions, segmenter, size, seed)
    check_outputs([out], images, labels)
    model = learner_named(learner).set_params(seed=stages.seed)
    inputs = open_inputs([images])
    table, failures = open_labels(labels, inputs), Failures()
    annotator = Annotator(
        **stages.arguments(inputs),
        learner=model,
        batch_size=batch_size,
        device=device,
        seed=stages.seed,
        progress=True,
    )
    annotator.fit(inputs, table, groups=table.column(groups) if groups else None, on_error=failures)
    annotator.save(out)
    kind = "images" if inputs.has_pixels else "bags"
    print(plain(f"Learned {listing(table.terms, 30)} from {len(table) - failures.count} {kind}; wrote {out}"))
    failures.finish()
