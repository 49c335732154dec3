"""LinRec (Liu et al., arXiv 2411.01537): SASRec with L2-normalised linear attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recbole_ext.next_item.models.layers.attention import ByBucket, SelfAttention
from recbole_ext.next_item.models.sasrec import SASRec
from recbole_ext.next_item.settings import NextItemSettings
from recbole_ext.ops.layout import Layout
from recbole_ext.ops.scan import selective_scan


class LinearAttention(SelfAttention):
    """out_t = Σ_{s<=t} (q_t · k_s) v_s / √d. The authors' code sums over padding and later items too."""

    scan_kernel = "auto"

    def forward(self, x: Tensor, layout: Layout, bias: ByBucket = None, maps: ByBucket = None) -> Tensor:
        """(T, D) to (T, D). There are no attention maps to bias or to record."""
        query, key, value = self.split_heads(x)
        query, key = (F.normalize(F.elu(side), dim=-1, eps=1e-8) for side in (query, key))
        # A running sum of k vᵀ, read by q, is a scan that never decays.
        steps, no_decay = torch.ones_like(value[:, 0]), value.new_zeros(value.shape[2], value.shape[2])
        heads = zip(query.unbind(1), key.unbind(1), value.unbind(1), strict=True)
        sums = [selective_scan(v, steps, no_decay, k, q, layout, self.scan_kernel) for q, k, v in heads]
        return self.output(torch.cat(sums, 1) * self.scale)


class LinRec(SASRec):
    """SASRec with linear attention in place of softmax attention."""

    def attention(self, config: NextItemSettings) -> nn.Module:
        attention = LinearAttention(config["hidden_size"], config["n_heads"], dropout=0.0, causal=True)
        attention.scan_kernel = config["scan_kernel"]
        return attention
