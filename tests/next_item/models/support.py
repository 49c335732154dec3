"""What the tests of accelerators share."""

import pytest
import torch

from recbole_ext import registry
from tests.support import cycles, in_memory

DATA = in_memory(cycles(users=4), domains=True)


WITHOUT_WAITS = [(entry.name, {}) for entry in registry.MODELS if entry.name != "Pop"] + [
    ("STARRec", {"n_layers": 2, "similarity": "code", "use_text": True}),
    ("SASRec", {"loss_type": "BPR"}),
    ("Mamba4Rec", {"softmax_samples": 5}),
    ("STARRec", {"softmax_samples": 5, "seen_offset": True, "weight_average": 0.9, "clip_grad_norm": 1.0}),
    ("BERT4Rec", {"softmax_samples": 5, "seen_offset": True}),
    ("AutoCDSR", {"backbone": "BERT4Rec", "penalty": "entropy"}),
    ("M2Rec", {"filter_mode": "circular", "text_fusion": "output", "text_gate": "position"}),
    ("M2Rec", {"filter_mode": "channel", "text_fusion": "input"}),
    ("M2Rec", {"filter_mode": "time"}),
]


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
