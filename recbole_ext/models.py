"""The built-in next-item models and their blocks, for subclassing. docs/own-model.md describes them.

The modules of the first release stay importable under this name, because users' classes may import from them.
"""

import importlib
import pkgutil
import sys

from recbole_ext.next_item import models
from recbole_ext.next_item.models.autocdsr import AutoCDSR
from recbole_ext.next_item.models.autocdsrplus import AutoCDSRPlus
from recbole_ext.next_item.models.bert4rec import BERT4Rec
from recbole_ext.next_item.models.bsarec import BSARec
from recbole_ext.next_item.models.esasrec import eSASRec
from recbole_ext.next_item.models.gru4rec import GRU4Rec
from recbole_ext.next_item.models.hstu import HSTU
from recbole_ext.next_item.models.layers.attention import SelfAttention, TransformerLayer
from recbole_ext.next_item.models.layers.experts import Experts
from recbole_ext.next_item.models.layers.mamba import Mamba, MambaLayer
from recbole_ext.next_item.models.layers.preference import PreferenceAttention
from recbole_ext.next_item.models.linrec import LinRec
from recbole_ext.next_item.models.m2rec import M2Rec
from recbole_ext.next_item.models.mamba4rec import Mamba4Rec
from recbole_ext.next_item.models.sasrec import SASRec
from recbole_ext.next_item.models.sigma import SIGMA
from recbole_ext.next_item.models.starrec import STARRec
from recbole_ext.ops.layers import DropNorm, FeedForward, PackedGRU

__all__ = ["SIGMA", "AutoCDSR", "AutoCDSRPlus", "BERT4Rec", "GRU4Rec", "LinRec", "M2Rec", "Mamba4Rec", "SASRec"]
__all__ += ["DropNorm", "Experts", "FeedForward", "Mamba", "MambaLayer", "PackedGRU", "PreferenceAttention", "STARRec"]
__all__ += ["HSTU", "BSARec", "SelfAttention", "TransformerLayer", "eSASRec"]
__path__: list[str] = []
_MOVED = {"shares": f"{models.__name__}.batch_means", "layers.basic": "recbole_ext.ops.layers"}
_MOVED |= {"layers.mamba_layer": f"{models.__name__}.layers.mamba", "layers.recurrent": _MOVED["layers.basic"]}
_FOUND = [module.name for module in pkgutil.walk_packages(models.__path__, f"{models.__name__}.")]
for _old, _new in ({name.removeprefix(f"{models.__name__}."): name for name in _FOUND} | _MOVED).items():
    sys.modules[f"{__name__}.{_old}"] = globals()[_old] = importlib.import_module(_new)
