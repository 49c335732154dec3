"""Turns what earlier releases wrote into today's format, as each file is read. No other code knows of them.

Nothing is written, so a read-only folder opens too. Commits abd7f70 and 55f45b3 both wrote format 1. Only the second
recorded digests and provenance. properties/format-1.yaml has the settings that changed.
"""

import hashlib
import io
import json
import tokenize
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from recbole_ext.config import properties, yaml_io
from recbole_ext.config.settings import Pinned
from recbole_ext.data.dataset import Dataset, Split
from recbole_ext.errors import RecxError
from recbole_ext.files import file_digest
from recbole_ext.runs.provenance import data_digests
from recbole_ext.user_models.importing import folder_of

Record = dict[str, Any]
FORMAT = 2
_ADDED = "added-clients.safetensors"
_INPUTS = {"settings.yaml", "run.json", "vocabulary.json", "events.safetensors", "items.json", "sites.json"}
_INPUTS |= {"initial.safetensors", _ADDED}
_DAMAGE = OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError  # Whoever reads the file reports it.
_UNMASKED = (
    "This result is from a release that did not count a masked repeat as a miss. {:.1%} of its test cases are repeats, "
    "so its masked scores are too high. `recx evaluate` gives the right ones."
)
_SEEDED = "drawn from `seed`, which is stored with the run, so the noise can be reproduced and subtracted"


def _raw(path: Path) -> Record:
    """A file as it is, or nothing."""
    with suppress(*_DAMAGE):
        return dict(json.loads(path.read_bytes()))
    return {}


def _layers(first_release: bool) -> list[Record]:
    table = properties.read("format-1")
    return table["both_releases"] + (table["first_release"] if first_release else [])


def _without_removed(settings: Record) -> Record:
    """Format 1 also wrote the number of epochs into a `lr_schedule_epochs` that was not given."""
    filled = settings.get("lr_schedule_epochs") and settings["lr_schedule_epochs"] == settings.get("epochs")
    kept = {key: value for key, value in settings.items() if key not in properties.read("format-1")["removed"]}
    return kept | ({"lr_schedule_epochs": None} if filled else {})


def _settings(stored: Record) -> Record:
    layers = [layer for layer in _layers(True) if "preset" not in layer["when"] and Pinned(**layer).applies(stored)]
    lacking = {key: value for layer in layers for key, value in layer["settings"].items() if key not in stored}
    return _without_removed(stored) | lacking


def _pinned(first_release: bool, runs: list[Record]) -> list[Record]:
    """The defaults of a study or a search, whose `runs` have these settings."""
    versions = {run.get("preset_version") for run in runs if run.get("preset") and run["model"] != "Pop"}
    cases: list[Record] = [{"model": "Pop"}, {"preset_version": 1}, *([{}] if first_release or versions == {1} else [])]
    presets = properties.read("format-1")["first_presets"].items()
    return _layers(first_release) + [
        {"when": {"preset": name} | x, "settings": own} for name, own in presets for x in cases
    ]


def _digest_without_comments(path: Path) -> str:
    content = path.read_bytes()
    lines = [line.decode(errors="replace") for line in content.splitlines()]
    for token in tokenize.tokenize(io.BytesIO(content).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    return hashlib.sha256("\n".join(filter(None, map(str.rstrip, lines))).encode()).hexdigest()


def _provenance(record: Record) -> Record:
    """Format 1 hashed a user's source without its comments. A file that is unchanged gets its plain digest."""
    provenance = {"inputs": {}, "data": {}, "source": {}} | record.get("provenance", {})
    source, root = provenance["source"], provenance["source"] and folder_of(record["settings"]["model"])
    for name in source if root else ():
        with suppress(*_DAMAGE, SyntaxError, tokenize.TokenError):
            if source[name] == _digest_without_comments(root / name):
                source[name] = file_digest(root / name)
    return provenance


def _stored_data(folder: Path) -> tuple[Record, Record] | None:
    with suppress(*_DAMAGE):
        return safetensors.numpy.load_file(folder / "events.safetensors"), _raw(folder / "vocabulary.json")
    return None


def _void_privacy(folder: Path) -> Record:
    """The first release drew its noise from the seed. Only later rounds record how many were allowed."""
    history = _raw(folder / "result.json").get("history", [])
    with suppress(*_DAMAGE), safetensors.safe_open(folder / "last.safetensors", "np") as file:
        history = json.loads(file.metadata()["state"])["history"]
    seeded = sum("rounds_allowed" not in entry for entry in history)
    if not seeded or not yaml_io.read_mapping(folder / "settings.yaml").get("noise_multiplier"):
        return {}
    reason = f"the noise and the client sample of its first {seeded} rounds were {_SEEDED}"
    privacy = {"mechanism": "gaussian", "randomness": "seed", "guarantee": f"none, because {reason}", "epsilon": None}
    advice = "Its scores are still valid. Train a new run to get a guarantee."
    return {"privacy": privacy, "warnings": [f"This run has no privacy guarantee, because {reason}. {advice}"]}


def _model(folder: Path) -> str:
    with suppress(*_DAMAGE, RecxError):
        return str(yaml_io.read_mapping(folder / "settings.yaml")["model"])
    return ""


def _manifest(folder: Path, record: Record) -> Record:
    provenance = _provenance(record)
    if not provenance["data"] and (data := _stored_data(folder)):
        arrays = {name: array for name, array in data[0].items() if not name.startswith("text")}  # They may round.
        provenance["data"] = data_digests(arrays, {name: x for name, x in data[1].items() if name.endswith("_tokens")})
    settings = _without_removed(record.get("settings", {}))
    chosen = {"chosen": ["mask_seen"]}  # A study may have chosen it, and recorded that for itself.
    task = {"task": "next_item"} if ":" in _model(folder) else {}  # A user's class could have no other.
    return (
        record
        | {"provenance": provenance, "settings": settings, "fixed_results": _void_privacy(folder)}
        | chosen
        | task
    )


def _result(folder: Path, record: Record) -> Record:
    record = record | {"warnings": []} | _void_privacy(folder)
    if "protocols" in record and "test_by_repeat" not in record and (stored := _stored_data(folder)):
        data = Dataset.from_stored(*stored)
        repeats = data.repeated[data.targets(Split.TEST)]
        for report in (record, *record["protocols"]) if repeats.any() else ():
            if report["protocol"]["mask_seen"] and report["protocol"].get("sampler") != "distinct":
                report["warnings"] = [_UNMASKED.format(repeats.mean())]
    return record


def _digests(folder: Path, record: Record) -> Record:
    """A file had a list of digests: none until it was written, and two while it was being replaced."""
    found = {}
    for name, digests in record["sha256"].items():
        if digests and (name in _INPUTS or (folder / "result.json").exists()):
            now = len(digests) > 1 and (folder / name).exists() and file_digest(folder / name)
            found[name] = now if now in digests else digests[-1]
    inputs = {name: digest for name, digest in found.items() if name in _INPUTS or _ADDED in found}
    return {"inputs": inputs, "results": {name: digest for name, digest in found.items() if name not in inputs}}


def _study(folder: Path, record: Record) -> Record:
    runs = [_raw(path).get("settings", {}) for path in folder.glob("runs/*/*/*/run.json")]
    runs += [_raw(path).get("settings", {}) for path in folder.glob("tuning/*/*/tuning.json")]
    record.pop("masked", None)
    return record | {"defaults": _pinned(record.get("settings_version", 1) == 1, runs)}


def _search(folder: Path, record: Record) -> Record:
    """The first release marked an interrupted trial in the trial itself. A trial's id is its number."""
    settings, journal, interrupted = record["settings"], folder / "trials.log", []
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        with suppress(*_DAMAGE):
            interrupted += [log["trial_id"]] if "interrupted" in (log := json.loads(line))["user_attr"] else []
    return record | {
        "data_fingerprint": settings.pop("version of the data"),
        "settings": _without_removed(settings),
        "defaults": _pinned(record.get("settings_version", 1) == 1, [settings]),
        "provenance": _provenance(record),
        "withdrawn": interrupted,
        "keeps_space": "partition" in settings,  # The default space of sensing models was another.
        "scores_blends": False,  # Its new trials must be scored as its earlier ones were.
    }


def _best(searched: Record, best: Record) -> Record:
    """It names only what differs from the defaults. What was tuned for a sensing network is of no use with another."""
    layers = [layer for layer in _layers(False) if "partition" in layer["when"] and Pinned(**layer).applies(searched)]
    earlier = {key: value for layer in layers for key, value in layer["settings"].items()}
    return {key: x for key, x in earlier.items() if key not in ("baseline", "local_learning_rate")} | _without_removed(
        best
    )


_STEPS = {"run.json": _manifest, "result.json": _result, "digests.json": _digests, "study.json": _study}
_STEPS["tuning.json"] = _search


def tensor_name(stored: str) -> str:
    """Format 1 kept each click client's groups on the server."""
    return stored.replace("server/kept: group membership", "clients/group membership")


def migrate(path: Path, content: Record | None) -> Record | None:
    """The content of a file of a run, a study or a search, as format 2 has it. None stands for a missing file."""
    folder = path.parent
    if content is None:  # The first release kept no digests.
        first = path.name == "digests.json" and _raw(folder / "run.json").get("format") == 1
        return {"inputs": {}, "results": {}} if first and "settings" not in _raw(folder / "run.json") else None
    if path.name == "settings.yaml" and "metric_decimal_place" in content and "kernels" not in content:  # A run's.
        return _settings(content)
    if path.name == "best.yaml" and _raw(folder / "tuning.json").get("format") == 1:
        return _best(_raw(folder / "tuning.json").get("settings", {}), content)
    if path.name in _STEPS and content.get("format", 1) == 1:
        record = _STEPS[path.name](folder, content) | {"format": FORMAT}
        return {key: value for key, value in record.items() if key != "settings_version"}
    return content
