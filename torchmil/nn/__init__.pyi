from .attention import AttentionNetwork as AttentionNetwork
from .gp import InstanceGP as InstanceGP
from .likelihood import BagELBO as BagELBO
from .likelihood import SoftmaxBagLikelihood as SoftmaxBagLikelihood
from .pooling import BagPool as BagPool
from .pooling import GatedAttentionPool as GatedAttentionPool
from .pooling import PrototypeMap as PrototypeMap
