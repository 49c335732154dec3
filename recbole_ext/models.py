"""The released import paths of the next-item models. Users' classes, and so their stored runs, may import from them."""

import importlib
import pkgutil
import sys

from recbole_ext.next_item import models

__path__: list[str] = []
_MOVED = {"shares": f"{models.__name__}.batch_means", "layers.basic": "recbole_ext.ops.layers"}
_MOVED |= {"layers.mamba_layer": f"{models.__name__}.layers.mamba", "layers.recurrent": _MOVED["layers.basic"]}
_FOUND = [module.name for module in pkgutil.walk_packages(models.__path__, f"{models.__name__}.")]
for _old, _new in ({name.removeprefix(f"{models.__name__}."): name for name in _FOUND} | _MOVED).items():
    sys.modules[f"{__name__}.{_old}"] = globals()[_old] = importlib.import_module(_new)
