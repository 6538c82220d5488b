"""The ``torchmil`` command."""

from torchmil.cli.app import main

__all__ = ["main"]
