from . import demo as demo
from . import evaluation as evaluation
from . import functional as functional
from . import io as io
from . import nn as nn
from . import report as report
from .annotation import Annotation as Annotation
from .annotator import Annotator as Annotator
from .annotator import load as load
from .bags import Bags as Bags
from .bags import collate as collate
from .errors import InputError as InputError
from .features.region_features import RegionFeatures as RegionFeatures
from .io.labels import Labels as Labels
from .learners.attention_mil import AttentionMIL as AttentionMIL
from .learners.citation_knn import CitationKNN as CitationKNN
from .learners.diverse_density import DiverseDensity as DiverseDensity
from .learners.ebmil import EBMIL as EBMIL
from .learners.ensemble import Ensemble as Ensemble
from .learners.gpmil import GPMIL as GPMIL
from .learners.mi_boosting import MIBoosting as MIBoosting
from .learners.one_norm_svm import OneNormSVM as OneNormSVM
from .learners.set_kernel_gp import SetKernelGP as SetKernelGP
from .runtime import local_device as local_device
from .segmentation.jseg import JSEG as JSEG
from .segmentation.ncut import NCut as NCut

__version__: str
