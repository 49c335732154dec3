"""Checks merged settings, and reports every problem in one message."""

import functools
from typing import Any

from pydantic import TypeAdapter, ValidationError

from recbole_ext import registry
from recbole_ext.config import schema
from recbole_ext.errors import InputError, quoted, suggestion


@functools.cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind)


def _check(key: str, value: Any, kind: Any, problems: list[str]) -> Any:
    if not isinstance(kind, dict):
        try:
            return _adapter(kind).validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            problems.append(f"{key} is {quoted(value)}: {reason[0].lower()}{reason[1:]}")
            return value
    if not isinstance(value, dict):
        problems.append(f"{key} is {quoted(value)}: should have keys among {', '.join(kind)}")
        return value
    for name in value.keys() - kind.keys():
        hint = suggestion(str(name), kind) or f" It has {', '.join(kind)}."
        problems.append(f"{key}.{name} is not a setting.{hint}")
    return {name: _check(f"{key}.{name}", value[name], kind[name], problems) for name in kind if name in value}


def _conflicts(settings: dict[str, Any]) -> list[str]:
    problems = []
    if settings.get("n_heads") and settings.get("hidden_size", 0) % settings["n_heads"]:
        problems.append(f"hidden_size {settings['hidden_size']} is not a multiple of n_heads {settings['n_heads']}")
    if settings.get("use_mamba") is False and settings.get("use_attention") is False:
        problems.append("use_mamba and use_attention cannot both be false")
    if settings.get("use_text") and settings.get("text_fusion") == "none" and not settings["text_in_items"]:
        problems.append("with text_fusion none and text_in_items false, nothing reads the text. Set use_text false")
    if (settings.get("preference_index") or 0) > settings.get("preference_count", 0):
        problems.append("preference_index cannot be more than preference_count")
    if len(settings["eval_args"]["split"]) != 1:
        problems.append("eval_args.split takes exactly one of LS, RS and TS")
    split = settings["eval_args"]["split"]
    if settings["tie_order"] == "recbole" and (
        "TS" in split or ("RS" in split and settings["eval_args"]["group_by"] == "none")
    ):
        problems.append("tie_order recbole rounds times, which would mix the parts of a split by global time")
    if settings["USER_ID_FIELD"].lower() == settings["ITEM_ID_FIELD"].lower():
        problems.append("USER_ID_FIELD and ITEM_ID_FIELD name the same column")
    return problems


def _federated_conflicts(settings: dict[str, Any]) -> list[str]:
    problems = []
    if settings["noise_multiplier"] and not settings["clip_update"]:
        problems.append("noise_multiplier needs clip_update, which bounds what one user can change")
    if settings["federation"] != "federated":
        needless = ("n_groups", "laplace_noise", "clip_update", "noise_multiplier")
        if used := [key for key in needless if settings[key]]:
            problems.append(f"federation {settings['federation']} has no use for {', '.join(used)}. Try FedSASRec")
    if set(settings["eval_args"]["mode"].values()) != {"full"}:
        problems.append("a click model is scored on its labels, so eval_args.mode does not apply")
    return problems


def _engine_conflicts(settings: dict[str, Any]) -> list[str]:
    if not settings["flower_address"]:
        given = settings["flower_certificates"] or settings["flower_insecure"]
        return ["--root-certificates and --insecure go with --address"] if given else []
    problems = [] if settings["engine"] == "flower" else ["--address goes with --engine flower"]
    if settings["model"] == "Centralised" or settings.get("federation") == "central":
        problems.append("a centralised model needs all the data in one place, so it cannot run on real sites")
    if settings.get("pretrain_epochs") and not settings["pretrain_dataset"]:
        problems.append("the server has no samples of the sites, so pretrain_epochs needs a pretrain_dataset")
    if held := [key for key, value in settings.items() if key.startswith("holdout_") and value]:
        problems.append(f"the server does not know the sites' clients, so give {held[0]} to `recx flower node`")
    return problems


def refuse(problems: list[str]) -> None:
    if problems:
        sentences = [problem if problem.endswith((".", "?")) else problem + "." for problem in problems]
        raise InputError("\n  ".join(["Bad settings:", *sentences]) if len(problems) > 1 else sentences[0])


def validate(settings: dict[str, Any], problems: list[str]) -> dict[str, Any]:
    """The settings in their proper types. Raises if they, or the caller, found any problem."""
    task = registry.find(str(settings["model"])).task if "model" in settings else "next_item"
    federated = task != "next_item"
    kinds = schema.GENERAL | schema.MODEL | (schema.FEDERATED if federated else {})
    kinds |= schema.SENSING if task == "sensing" else {}
    checked = {key: _check(key, value, kinds.get(key, Any), problems) for key, value in settings.items()}
    refuse(problems)
    refuse(_engine_conflicts(checked) if federated else [])
    if task != "sensing":
        refuse(_conflicts(checked) + (_federated_conflicts(checked) if federated else []))
    if federated:
        return checked

    # The metric that selects the checkpoint is always computed, whatever `metrics` and `topk` say.
    name, _, k = checked["valid_metric"].lower().partition("@")
    selecting = [metric for metric in schema.METRICS if metric.lower() == name]
    checked["metrics"] = list(dict.fromkeys(checked["metrics"] + selecting))
    checked["topk"] = sorted({*checked["topk"], *([int(k)] if k else [])})
    return checked
