"""Time torchmil and its peers in one run, and print Markdown tables.

TORCHMIL_DATA=data python scripts/benchmark.py [PART...] [--device cuda]
"""

from bench.fits import fits
from bench.jobs import jobs
from bench.kernels import distances, kernels
from bench.neural import epochs
from bench.options import parser_of_parts
from bench.release import release
from bench.scale import cohort, disk, disk1000, scale
from bench.slides import giant, slides
from bench.stages import batches, compiled, stages
from bench.timing import Clock, hardware

from torchmil.core.devices import resolve_device

PARTS = (
    release,
    stages,
    kernels,
    jobs,
    distances,
    fits,
    batches,
    compiled,
    scale,
    cohort,
    disk,
    disk1000,
    epochs,
    slides,
    giant,
)


def main() -> None:
    options = parser_of_parts(__doc__, PARTS, PARTS[:4]).parse_args()
    clock = Clock(resolve_device(options.device))
    print(hardware(clock.device))
    flops, copied = clock.rates()
    print(f"Matrix products: {flops / 1e9:.0f} GFLOP/s. Copies: {copied / 1e9:.0f} GB/s.")
    for part in options.parts:
        part(clock)


if __name__ == "__main__":
    main()
