"""The interface that programs depend on, as plain data. `python -m tests.interface` prints it for a new release."""

import inspect
import json

import click
from recbole_ext.cli.main import main

import recbole_ext
from recbole_ext import registry
from recbole_ext.config.settings import resolve

MACHINE_SETTINGS = ("data_path",)


def commands(command=main, name="recx"):
    """Each command's flags and arguments."""
    parameters = {}
    for position, parameter in enumerate(command.params):
        about = parameter.to_info_dict()
        default = about["default"] if isinstance(about["default"], bool | int | float | str) else None
        described = {key: about.get(key) for key in ("required", "nargs", "multiple", "is_flag")}
        described |= {"default": default, "choices": list(about["type"].get("choices", ()))}
        spellings = parameter.opts + parameter.secondary_opts
        parameters |= dict.fromkeys(spellings if isinstance(parameter, click.Option) else [f"#{position}"], described)
    found = {name: parameters}
    for part, child in getattr(command, "commands", {}).items():
        found |= commands(child, f"{name} {part}")
    return found


def _parameters(function):
    def default(value):
        return (
            None
            if value is inspect.Parameter.empty
            else type(value).__name__
            if " at 0x" in repr(value)
            else repr(value)
        )

    return [[p.name, p.kind.name, default(p.default)] for p in inspect.signature(function).parameters.values()]


def signatures():
    """Of the public functions and classes, and of the methods that recx gives those classes."""
    found = {}
    for name in recbole_ext.__all__:
        value = getattr(recbole_ext, name)
        if not (isinstance(value, type) and issubclass(value, Exception)):
            found[name] = _parameters(value)
        for method, function in inspect.getmembers(value, inspect.isfunction) if isinstance(value, type) else ():
            if not method.startswith("_") and function.__module__.startswith("recbole_ext"):
                found[f"{name}.{method}"] = _parameters(function)
    return found


def default_settings():
    """Each model's settings. Those that it shares with its task's first model are listed once, under that model."""
    found, firsts = {}, {}
    for entry in registry.ALL_MODELS:
        settings = resolve([{"model": entry.name, "dataset": "toy"}])
        settings = {key: value for key, value in settings.items() if key not in MACHINE_SETTINGS}
        first, shared = firsts.setdefault(entry.task, (entry.name, settings))
        same = [key for key in shared if entry.name != first and key in settings and settings[key] == shared[key]]
        own = {key: value for key, value in settings.items() if key not in same}
        found[entry.name] = {"like": first, "without": [key for key in shared if key not in settings], "own": own}
    return found


if __name__ == "__main__":
    parts = {"commands": commands(), "signatures": signatures(), "settings": default_settings()}
    lines = (
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        + "\n}"
        for title, part in parts.items()
    )
    print("{" + ",\n".join(lines) + "}")  # noqa: T201
