"""One file for each learner. Every file here is registered by its name."""

from pkgutil import iter_modules
from typing import Any

from torchmil.core.errors import InputError
from torchmil.core.registry import Registry

LEARNERS = Registry(__name__, [module.name for module in iter_modules(__path__) if not module.ispkg])


def learner_named(name: str) -> Any:
    """A default learner, by its name on the command line or by its class's."""
    if (found := LEARNERS.find(name)) is None:
        raise InputError(f"unknown learner {name!r}: use {', '.join(LEARNERS)}")
    return LEARNERS[found]()
