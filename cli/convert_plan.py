"""Prints how `recx convert` read a log of events."""

from typing import Any

from recbole_ext.errors import some

from .terminal import print_line


def _origins(columns: dict[str, str]) -> str:
    return ", ".join(f"{role} from {column}" for role, column in columns.items())


def print_plan(plan: dict[str, Any]) -> None:
    if others := plan.get("other_names"):
        print_line("Named otherwise: " + some((f"in {file}, {_origins(names)}" for file, names in others.items()), 3))
    if plan.get("kept"):
        print_line(f"Also kept: {_origins(plan['kept'])}")
    if plan.get("unused"):
        print_line(f"Unused columns: {some(plan['unused'], 20)} (see --keep)")
    if times := plan.get("times"):
        print_line(f"Times: read as {times['read_as']}, from {times['first']} to {times['last']} UTC")
    if plan.get("order_by"):
        print_line(f"Equal times: ordered by {', '.join(plan['order_by'])}")
    if share := plan.get("tied_share"):
        print_line(f"Equal times: {share:.0%} of consecutive events, which keep their rows' order (see --order-by)")
    if sessions := plan.get("sessions"):
        print_line(f"Sessions: {sessions['rows']:,} rows have no user, and get the id {sessions['prefix']}SESSION")
    if types := plan.get("event_types"):
        print_line(f"Event types: {some((f'{name} ({count:,})' for name, count in types.items()), 10)} (see --where)")
    for side, column in plan.get("joined_on", {}).items():
        print_line(f"{side.title()} file: joined on {column}")
