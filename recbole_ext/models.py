"""The built-in models and their blocks, for subclassing. docs/own-model.md and own-federated.md describe them."""

from recbole_ext.ctr.mrff import MRFF, FedNCF
from recbole_ext.next_item.models.attention import SelfAttention, TransformerLayer
from recbole_ext.next_item.models.autocdsr import AutoCDSR, AutoCDSRPlus
from recbole_ext.next_item.models.bsarec import BSARec
from recbole_ext.next_item.models.esasrec import eSASRec
from recbole_ext.next_item.models.gru4rec import GRU4Rec
from recbole_ext.next_item.models.hstu import HSTU
from recbole_ext.next_item.models.m2rec import M2Rec
from recbole_ext.next_item.models.mamba import Mamba, MambaLayer
from recbole_ext.next_item.models.mamba4rec import SIGMA, Mamba4Rec
from recbole_ext.next_item.models.starrec import Experts, PreferenceAttention, STARRec
from recbole_ext.next_item.models.transformer import BERT4Rec, LinRec, SASRec
from recbole_ext.ops.layers import DropNorm, FeedForward, PackedGRU
from recbole_ext.sensing.strategies.baselines import MOON, SCAFFOLD, Ditto, FedPAC, FedPer, FedProto, FedProx
from recbole_ext.sensing.strategies.fedali import FedAli

__all__ = ["SIGMA", "AutoCDSR", "AutoCDSRPlus", "BERT4Rec", "GRU4Rec", "LinRec", "M2Rec", "Mamba4Rec", "SASRec"]
__all__ += ["DropNorm", "Experts", "FeedForward", "Mamba", "MambaLayer", "PackedGRU", "PreferenceAttention", "STARRec"]
__all__ += ["HSTU", "BSARec", "SelfAttention", "TransformerLayer", "eSASRec"]
__all__ += ["MOON", "MRFF", "SCAFFOLD", "Ditto", "FedAli", "FedNCF", "FedPAC", "FedPer", "FedProto", "FedProx"]
