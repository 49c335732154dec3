"""The roles that a column of events can have. To add an optional column with its own flag, add one entry to ROLES."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Role:
    """How one kind of column is found in a source table, and how it is written to the .inter file."""

    type: Literal["token", "float"]
    # Groups of names as `names.simplified` spells them. An earlier group wins. Two matches in one group are ambiguous.
    usual_names: list[str]
    required: bool = False
    help: str | None = None


# A key is the name of the flag and of the written field. It must differ from the other flags of `recx convert`, and
# from row, ns, part, problem, place, excluded and clock, which `events.py` uses for its own columns.
ROLES = {
    "user": Role(
        "token",
        [
            "userid",
            "uid customerid reviewerid visitorid clientid memberid accountid",
            "user customer reviewer visitor client member username",
            "sessionid session",
        ],
        required=True,
        help="The user's id. Columns with usual names are found without these flags.",
    ),
    "item": Role(
        "token",
        [
            "itemid",
            "parentasin",
            "iid productid movieid asin videoid sku articleid trackid songid bookid isbn businessid gmapid stockcode",
            "item product movie video article track song book",
            "aid",
        ],
        required=True,
        help="The item's id.",
    ),
    "time": Role(
        "float",
        [
            "timestamp",
            "unixreviewtime timems timestampms unixtime epoch eventtimestamp",
            "datetime ts eventtime createdat",
            "time date eventdate orderdate purchasedate invoicedate reviewtime day",
        ],
        required=True,
        help="When it happened.",
    ),
    "rating": Role("float", ["rating", "overall stars"], help="'' leaves it out, as for any optional column."),
    "label": Role(
        "float", ["label", "click isclick clicked"], help="What to predict: a click (1 or 0), or a sensor's activity."
    ),
    "domain": Role("token", ["domain"], help="Each event's domain, such as books or films."),
    "event": Role(
        "token",
        ["eventtype", "event", "behaviortype", "behavior behaviour", "actiontype", "action", "eventname"],
        help="Each event's type, such as view or purchase.",
    ),
}


def optional_roles(*types: str) -> list[str]:
    """The names of the optional roles that have one of these atomic types."""
    return [name for name, role in ROLES.items() if not role.required and role.type in types]


def reserved_fields() -> list[str]:
    """RecBole keeps one table of fields for all files, so no other column may have one of these names."""
    return ["user_id", "item_id", "timestamp", "position", *optional_roles("float", "token")]


def flag(role: str) -> str:
    return "--" + role.replace("_", "-")
