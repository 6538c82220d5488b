"""From saved names to classes. A file can name nothing that a registry does not list."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, NoReturn

from torchmil.core.errors import InputError
from torchmil.core.types import Record

Description = Record


class Registry:
    """The stages in one package, imported on demand.

    The module ``citation_knn`` holds the class ``CitationKNN``, whose name in files and commands is
    "citation-knn". A class has ``settings()``, which gives its constructor's arguments.
    """

    def __init__(self, package: str, modules: Iterable[str]) -> None:
        self._modules = {module.replace("_", "-"): f"{package}.{module}" for module in modules}

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __getitem__(self, name: str) -> Any:
        members = vars(import_module(self._modules[name])).items()
        return next(
            value for key, value in members if key.lower() == _plain(name) and isinstance(value, type)
        )

    def find(self, name: str) -> str | None:
        """The registered name, given that or the class's in any letter case."""
        return next((key for key in self if _plain(key) == _plain(name)), None)

    def describe(self, stage: Any) -> Description:
        """A stage's name and settings; for a user's own class, just that it is one."""
        name = self.find(type(stage).__name__)
        if name is None or type(stage) is not self[name]:
            return {"own": type(stage).__name__}
        return {"name": name, "settings": stage.settings()}

    def build(self, description: Description) -> Any:
        """The unfitted object that `describe` described."""
        if "own" in description:
            missing_stage(description)
        if description["name"] not in self._modules:
            raise InputError(
                f"names a stage, {description['name']!r}, that this version of torchmil does not have"
            )
        settings = dict(description.get("settings", {}))
        if settings.get("members"):
            settings["members"] = [self.build(member) for member in settings["members"]]
        return self[description["name"]](**settings)


def missing_stage(description: Description) -> NoReturn:
    """A file cannot hold a user's code."""
    raise InputError(f"made with your own {description['own']}: pass one to torchmil.load again")


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
