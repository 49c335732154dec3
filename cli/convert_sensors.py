"""Prints how `recx convert sensors` read its tables."""

from typing import Any

from recbole_ext.errors import some

from .terminal import print_line


def print_reading(plan: dict[str, Any]) -> None:
    if renamed := [f"{name} from {column}" for name, column in plan["channels"].items() if name != column]:
        print_line(f"  {some(renamed, 20)}")
    if plan["times"]:
        pace = f", with {plan['source_rate']:g} rows a second" if plan["source_rate"] else ""
        print_line(f"Times: read as {plan['times']}{pace} (see --time-format)")
    if plan["unused"]:
        print_line(f"Unused columns: {some(plan['unused'], 20)} (see --channels, --subject, --position and --device)")
