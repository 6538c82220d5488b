"""Learn to annotate images from image-level terms, and see which region earned each term.

Names are imported on first use, so ``import torchmil`` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_SUBMODULES = ("demo", "evaluation", "functional", "io", "nn", "report")
_HOMES = {
    "Annotation": "annotation",
    "Annotator": "annotator",
    "AttentionMIL": "learners.attention_mil",
    "Bags": "bags",
    "CitationKNN": "learners.citation_knn",
    "DiverseDensity": "learners.diverse_density",
    "EBMIL": "learners.ebmil",
    "Ensemble": "learners.ensemble",
    "GPMIL": "learners.gpmil",
    "InputError": "errors",
    "JSEG": "segmentation.jseg",
    "Labels": "io.labels",
    "MIBoosting": "learners.mi_boosting",
    "NCut": "segmentation.ncut",
    "OneNormSVM": "learners.one_norm_svm",
    "RegionFeatures": "features.region_features",
    "SetKernelGP": "learners.set_kernel_gp",
    "collate": "bags",
    "load": "loading",
}
__all__ = [*_HOMES, *_SUBMODULES]

if TYPE_CHECKING:
    from torchmil import demo as demo
    from torchmil import evaluation as evaluation
    from torchmil import functional as functional
    from torchmil import io as io
    from torchmil import nn as nn
    from torchmil import report as report
    from torchmil.annotation import Annotation as Annotation
    from torchmil.annotator import Annotator as Annotator
    from torchmil.bags import Bags as Bags
    from torchmil.bags import collate as collate
    from torchmil.errors import InputError as InputError
    from torchmil.features.region_features import RegionFeatures as RegionFeatures
    from torchmil.io.labels import Labels as Labels
    from torchmil.learners.attention_mil import AttentionMIL as AttentionMIL
    from torchmil.learners.citation_knn import CitationKNN as CitationKNN
    from torchmil.learners.diverse_density import DiverseDensity as DiverseDensity
    from torchmil.learners.ebmil import EBMIL as EBMIL
    from torchmil.learners.ensemble import Ensemble as Ensemble
    from torchmil.learners.gpmil import GPMIL as GPMIL
    from torchmil.learners.mi_boosting import MIBoosting as MIBoosting
    from torchmil.learners.one_norm_svm import OneNormSVM as OneNormSVM
    from torchmil.learners.set_kernel_gp import SetKernelGP as SetKernelGP
    from torchmil.loading import load as load
    from torchmil.segmentation.jseg import JSEG as JSEG
    from torchmil.segmentation.ncut import NCut as NCut


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"torchmil.{name}")
    if name in _HOMES:
        return getattr(import_module(f"torchmil.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'torchmil' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
