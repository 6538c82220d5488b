"""The one table from saved names to classes. A file can name nothing that is not listed here."""

from typing import Any

import torchmil
from torchmil.errors import InputError

LEARNERS = {
    "ensemble": "Ensemble",
    "citation-knn": "CitationKNN",
    "gpmil": "GPMIL",
    "ebmil": "EBMIL",
    "set-kernel-gp": "SetKernelGP",
    "attention-mil": "AttentionMIL",
    "diverse-density": "DiverseDensity",
    "one-norm-svm": "OneNormSVM",
    "mi-boosting": "MIBoosting",
}
SEGMENTERS = {"ncut": "NCut", "jseg": "JSEG"}
_CLASSES = LEARNERS | SEGMENTERS

Description = dict[str, Any]


def describe(stage: object) -> Description:
    """A learner's or a segmenter's name and every setting; for a user's own class, just that it is one."""
    for name, class_name in _CLASSES.items():
        if type(stage).__name__ == class_name and type(stage) is getattr(torchmil, class_name):
            return {"name": name, "settings": stage.settings()}  # type: ignore[attr-defined]
    return {"own": type(stage).__name__}


def build(description: Description) -> Any:
    """The unfitted object that `describe` described."""
    if "own" in description:
        raise InputError(f"made with your own {description['own']}: pass one to torchmil.load again")
    if description["name"] not in _CLASSES:
        raise InputError(
            f"names a stage, {description['name']!r}, that this version of torchmil does not have"
        )
    settings = dict(description.get("settings", {}))
    if settings.get("members"):
        settings["members"] = [build(member) for member in settings["members"]]
    return getattr(torchmil, _CLASSES[description["name"]])(**settings)


def learner_named(name: str) -> Any:
    """A default learner, by its name on the command line or by its class's."""
    for key in LEARNERS:
        if key.replace("-", "") == name.lower().replace("-", "").replace("_", ""):
            return build({"name": key})
    raise InputError(f"unknown learner {name!r}: use {', '.join(LEARNERS)}")
