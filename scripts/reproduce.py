"""Measure accuracy and repeat the papers' experiments, and print Markdown tables.

TORCHMIL_DATA=data python scripts/reproduce.py [PART...] [--device cuda]
"""

import tempfile
import warnings
from pathlib import Path

from bench.accuracy import accuracy, cuts
from bench.bag_sets import bags
from bench.cohorts import patients, rare_terms, sets
from bench.datasets import Extractions
from bench.familiarity import calls, familiarity
from bench.findings import findings, fine_tuning
from bench.mask_ablations import mask_ablations
from bench.masks import mask_backbones, masks
from bench.neural import neural
from bench.options import parser_of_parts
from bench.outlined import outlined
from bench.papers import paper1, paper2, table_v
from bench.picture import picture
from bench.precision import half_precision
from bench.slide_accuracy import slide_backbone, slide_fields, slides, small_lesions
from bench.suggest import suggest
from bench.tcga import neural_subtypes, numbers, subtypes, survival, survival_cost
from bench.timing import hardware
from bench.witnesses import witnesses

from torchmil.core.devices import resolve_device

PARTS = (
    subtypes,
    neural_subtypes,
    survival,
    numbers,
    survival_cost,
    accuracy,
    masks,
    mask_backbones,
    findings,
    fine_tuning,
    witnesses,
    outlined,
    mask_ablations,
    picture,
    familiarity,
    calls,
    rare_terms,
    sets,
    patients,
    cuts,
    paper1,
    paper2,
    table_v,
    bags,
    suggest,
    slides,
    small_lesions,
    slide_backbone,
    slide_fields,
    half_precision,
)


def main() -> None:
    parser = parser_of_parts(__doc__, (*PARTS, neural), PARTS)
    parser.add_argument("--repeats", type=int, help="fewer splits and seeds, for a quick look")
    parser.add_argument("--cache", type=Path, help="a folder in which to keep the extracted bags")
    options = parser.parse_args()
    device = resolve_device(options.device)
    print(hardware(device))
    warnings.filterwarnings("ignore", "no (positive|negative) example|Label .* is present in all")
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            part(Extractions(options.cache or Path(scratch), device), options.repeats)


if __name__ == "__main__":
    main()
