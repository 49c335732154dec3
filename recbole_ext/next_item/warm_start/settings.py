"""The settings of a new run, which are those of an earlier run if it starts from that run's weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from recbole_ext import distributed, registry
from recbole_ext.config import properties
from recbole_ext.config.kinds import Mark
from recbole_ext.config.settings import Layer, Settings, named_in
from recbole_ext.errors import Mismatch, NoData, Unsupported, quoted
from recbole_ext.progress import Progress
from recbole_ext.runs.folder import Run, read_record
from recbole_ext.tasks import resolve, schema_of
from recbole_ext.user_models import importing

KEY, DEFAULT_MODEL = "warm_start_from", "STARRec"


def _open(folder: str, model: str | None) -> tuple[Run, Any]:
    """A run that a run of `model` can start from, and its settings. None stands for the run's own model."""
    run = Run.open(Path(folder).expanduser())
    own = str(run.stored_settings().get("model"))
    if registry.find(own).task != registry.NEXT_ITEM:
        raise Unsupported(f"{folder} is a federated run, and --from is for next-item runs. Train a new run without it.")
    if not registry.find(own).learns:
        raise Unsupported(f"{own} only counts events, so {folder} has no weights to start from. Leave out --from.")
    if model and registry.find(model).name != own:
        raise Mismatch(f"{folder} has the weights of {own}, which {model} cannot start from. Leave out --model.")
    if not run.best_file.exists():
        raise NoData(f"{folder} has no {run.best_file.name} to start from. Go on with `recx train --resume`.")
    return run, run.settings()


def open_earlier(settings: Any) -> tuple[Run, Any]:
    """The run that these settings start from, and its settings.

    Sizes are compared here, because some, such as the number of heads, change what weights mean and not their shapes.
    """
    (run, earlier), schema = _open(settings[KEY], settings["model"]), schema_of(settings["model"])
    sizes = {*schema.marked(Mark.SIZE)} - {*schema.marked(Mark.TRAINING), "uniform_negatives"}
    sizes |= {"use_text", "text_components"} if earlier.get("use_text") else {"use_text"}
    if changes := differences(settings, earlier, sorted(sizes)):
        raise Mismatch(f"The weights of {settings[KEY]} need {changes}. Undo that change, or leave out --from.")
    return run, earlier


def differences(settings: Any, earlier: Settings, keys: Sequence[str]) -> str:
    changed = [key for key in keys if settings.get(key) != earlier.get(key)]
    return "; ".join(f"{key} {quoted(earlier.get(key))}, not {quoted(settings.get(key))}" for key in changed)


def _inherited(named: Settings) -> Settings:
    """The earlier run's settings, with a short schedule. Those of the machine and the data set's name are not kept."""
    if model := named.get("model") and str(named["model"]):
        importing.trust(model)
    earlier = _open(str(named[KEY]), model)[1]
    schema = schema_of(earlier["model"])
    own = {*schema.marked(Mark.MACHINE), "dataset", KEY, "warm_start_history"} - {"ignore_unknown_keys"}
    settings = {key: value for key, value in earlier.items() if key not in own}
    if named.get("benchmark", earlier["benchmark"]) != earlier["benchmark"]:
        kind = "a benchmark" if earlier["benchmark"] else "a served log"
        raise Mismatch(f"{named[KEY]} was trained as {kind}, and so is a run that starts from it. Leave out --from.")
    if named.get("preset") and "preset" in schema.marked(Mark.PROTOCOL):  # It would lie under these settings.
        preset = schema.preset(str(named["preset"]))
        settings |= {key: value for key, value in preset.items() if key in settings}
    return settings | {key: value for key, value in properties.read("warm_start").items() if key in settings}


def earlier_plan(given: Layer) -> dict[str, Any] | None:
    """How the data was converted of the run that these settings start from, if there is one."""
    if (folder := named_in([given]).get(KEY)) in (None, "None"):
        return None
    return read_record(Run.open(Path(folder).expanduser()).vocabulary_file).get("plan")


def resolve_new_run(layers: Sequence[Layer], progress: Progress) -> Any:
    """As `resolve`, but the settings of a run that the layers start from replace the defaults."""
    named = named_in(layers)
    if named.get(KEY) in (None, "None"):
        return resolve([{"model": DEFAULT_MODEL}, *layers], progress)
    if (folder := Path(str(named[KEY])).expanduser()).is_symlink():  # `recx promote` will repoint it.
        named = named_in(layers := [*layers, {KEY: str(folder.resolve())}])
    inherited = distributed.on_rank_zero(lambda: _inherited(named))
    settings = resolve([inherited, *layers, {"model": inherited["model"]}], progress)
    distributed.on_rank_zero(lambda: open_earlier(settings))  # A conflict is reported before any data is loaded.
    return settings


def leakage_warnings(result: dict[str, Any]) -> Iterator[str]:
    record = result.get("warm_start", {})
    for part, word in {"valid": "validation", "test": "test"}.items():
        if leaked := record.get(f"leaked_{part}_cases"):
            effect = "they are left out" if record.get("leaked_cases_left_out") else f"its {word} scores are too high"
            yield f"The weights from {record['run']} were trained on {leaked:,} {word} cases, so {effect}."
