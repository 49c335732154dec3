"""Which events are for training, validation and test."""

import numpy as np

from recbole_ext.config.settings import Settings
from recbole_ext.data.dataset import Part

_HELD_OUT = {
    "valid_and_test": (Part.TEST, Part.VALID),
    "valid_only": (Part.VALID,),
    "test_only": (Part.TEST,),
}


def split_name(settings: Settings) -> str:
    return "leave-one-out"


def leave_one_out(offsets: np.ndarray, mode: str) -> np.ndarray:
    """Hold out each sequence's last events. As in RecBole, one training target always stays."""
    parts = np.full(offsets[-1], Part.TRAIN, np.int8)
    for back, part in enumerate(_HELD_OUT[mode], 1):
        parts[offsets[1:][np.diff(offsets) >= back + 2] - back] = part
    return parts
