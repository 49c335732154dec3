"""The requests and answers of the server, with their limits. The OpenAPI page is made from these."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, StrictBool, model_validator

from recbole_ext.io.ids import id_text
from recbole_ext.serving.shaping import as_texts

MAX_BODY = 4 * 2**20  # Bytes.
MAX_SECONDS = 5  # For the headers to arrive, and again for the body.
MAX_K, MAX_HISTORY, MAX_IDS, MAX_CONDITIONS, MAX_TEXT, MAX_PREDICTIONS = 1000, 10_000, 100_000, 20, 1000, 1000
MAX_EVENTS = 10_000

Text = Annotated[str, Field(max_length=MAX_TEXT)]
Id = Annotated[Text, BeforeValidator(lambda value: id_text(value) if type(value) in (int, float) else value)]
_AS_LIST = BeforeValidator(lambda value: [value] if type(value) in (str, int, float) else value)


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


Conditions = Annotated[list[Text], Field(max_length=MAX_CONDITIONS), _AS_LIST]


class RuledRequest(_Request):
    k: int = Field(10, ge=1, le=MAX_K, strict=True)
    only: list[Id] | None = Field(None, max_length=MAX_IDS, description="List only these items.")
    exclude: list[Id] | None = Field(None, max_length=MAX_IDS, description="Never list these items.")
    where: Conditions | None = Field(None, description="Conditions on item columns, such as in_stock=true.")


class SimilarRequest(RuledRequest):
    item: Id


class ListRequest(RuledRequest):
    """Give a known user, a history or a cart, or several of them."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"history": ["a", "b"], "k": 5}]})

    user: Id | None = None
    history: list[Id] | None = Field(
        None, max_length=MAX_HISTORY, description="Item ids, oldest first. They follow the user's."
    )
    times: list[FiniteFloat] | None = Field(None, max_length=MAX_HISTORY, description="Their epoch seconds.")
    events: list[Id] | None = Field(None, max_length=MAX_HISTORY, description="Their event types.")
    cart: list[Id] | None = Field(None, max_length=MAX_HISTORY, description="List the rest of a basket with these.")
    keep_seen: StrictBool | None = Field(None, description="By default, as the server or the run has it.")
    boost: Annotated[Conditions, BeforeValidator(as_texts)] | None = Field(None, description="Such as brand=Acme:2.")
    reserve: Annotated[Conditions, BeforeValidator(as_texts)] | None = Field(None, description="Such as new=true:1.")
    diversity: float | None = Field(None, ge=0, le=1, strict=True)
    explain: StrictBool = Field(False, description="Give each item a reason.")
    domain: Text | None = None

    @model_validator(mode="after")
    def _has_a_subject(self) -> Self:
        if self.user is None and self.history is None and self.cart is None:
            raise ValueError("give user, history or cart")
        if self.history is None and (self.times is not None or self.events is not None):
            raise ValueError("times and events go with history")
        return self


class Entry(BaseModel):
    item: str
    title: str
    score: float
    reason: str = Field("", description="Only with explain.")


class _Answer(BaseModel):
    run: str = Field(description="Identifies the model that answered.")


def _epoch_seconds(value: Any) -> Any:
    with suppress(ValueError, OverflowError):
        if isinstance(value, str) and "-" in value[1:]:
            moment = datetime.fromisoformat(value)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return value


class NewEvent(_Request):
    user: Id
    item: Id
    time: Annotated[FiniteFloat, BeforeValidator(_epoch_seconds)] | None = Field(
        None, description="Epoch seconds, or as in 2024-01-31T15:30:00Z. By default, now."
    )
    event: Id | None = Field(None, description="Its type, such as view or purchase.")
    id: Id | None = Field(None, description="An event whose id is known is not added again.")


class EventsRequest(_Request):
    events: list[NewEvent] = Field(max_length=MAX_EVENTS)


class EventsAnswer(_Answer):
    added: int
    duplicates: int


class ListAnswer(_Answer):
    items: list[Entry]
    unknown: list[str] = Field(description="The item ids in the request that the run does not know.")
    fallback: bool = Field(description="Whether the list is of recent popularity, because nothing else was known.")
    warnings: list[str] = Field([], description="Only if a condition of `where` may not mean what was intended.")


class ClickRequest(_Request):
    """Pairs of a user and an item. A single user goes with every item."""

    users: Annotated[list[Id], Field(max_length=MAX_PREDICTIONS), _AS_LIST]
    items: Annotated[list[Id], Field(max_length=MAX_PREDICTIONS), _AS_LIST]


class ClickAnswer(_Answer):
    probabilities: list[float | None] = Field(description="null for a pair with an unknown user or item.")
    unknown: list[str]


class SampleRequest(_Request):
    """Windows or images, each in the shape and the units of the training data."""

    samples: list[list] = Field(max_length=MAX_PREDICTIONS)
    client: Id | None = Field(None, description="Use this client's model, and not the global one.")


class Label(BaseModel):
    label: str
    probability: float


class SampleAnswer(_Answer):
    predictions: list[Label]
