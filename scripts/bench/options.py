"""The command line that the benchmark and the experiments share."""

import argparse
from collections.abc import Callable, Sequence

Part = Callable[..., None]


def parser_of_parts(
    description: str, parts: Sequence[Part], default: Sequence[Part]
) -> argparse.ArgumentParser:
    """Takes ``--device``, and the names of some of ``parts``, which it gives back as the functions."""
    named = {function.__name__: function for function in parts}

    def part(name: str) -> Part:
        if name not in named:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(named)}")
        return named[name]

    listed = "".join(f"\n  {name}: {function.__doc__}" for name, function in named.items())
    parser = argparse.ArgumentParser(
        description=description, epilog=f"parts:{listed}", formatter_class=argparse.RawTextHelpFormatter
    )
    usual = " ".join(function.__name__ for function in default)
    parser.add_argument("parts", nargs="*", type=part, default=default, help=f"by default: {usual}")
    parser.add_argument("--device", default="cpu")
    return parser
