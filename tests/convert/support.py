from pathlib import Path

import numpy as np

from recbole_ext.next_item.loading import load_dataset
from tests.support import recx, recx_json, refused, settings_for


def saved(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def convert(kind, *arguments):
    return recx_json("convert", kind, *arguments, "--name", "toy", "--force")


def refusal(kind, *arguments, code=None, **fields):
    """The message. Nothing may be left behind."""
    message = refused(code, "convert", kind, *arguments, "--name", "refused", **fields)
    assert not list(Path("dataset_atomic").glob("*refused*"))
    return message


def warnings(kind, *arguments):
    stderr = recx("convert", kind, *arguments, "--name", "toy", "--force").stderr
    return "\n".join(line for line in stderr.splitlines() if line.startswith("Warning"))


def written(suffix="inter"):
    lines = Path(f"dataset_atomic/toy/toy.{suffix}").read_text(encoding="utf-8").removesuffix("\n").split("\n")
    return [line.split("\t") for line in lines]


def loaded(**settings):
    return load_dataset(settings_for(**settings))


def arrays(name="toy"):
    with np.load(f"dataset_atomic/{name}/{name}.npz", allow_pickle=False) as file:
        return dict(file)
