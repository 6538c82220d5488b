"""Feed damaged files to the parsers: each must give a result or an InputError.

python scripts/fuzz.py --seconds 180
"""

import argparse
import itertools
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from bench.mutation import parse_damaged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    outcomes, crashes, end = Counter[str](), set(), time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(
            lambda _: time.monotonic() < end, itertools.count(options.first_seed)
        ):
            try:
                outcomes["read" if parse_damaged(seed, Path(folder)) else "refused"] += 1
            except Exception as error:
                outcomes["crashed"] += 1
                place = traceback.extract_tb(error.__traceback__)[-1]
                if (place.filename, place.lineno) not in crashes:
                    crashes.add((place.filename, place.lineno))
                    print(f"seed {seed}:\n{traceback.format_exc(limit=-2)}")
    print(dict(outcomes))
    sys.exit(bool(crashes))


if __name__ == "__main__":
    main()
