"""What each kind of run answers. Each route is tried once as it is added, so that no request waits for a compiler."""

from contextlib import suppress
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from recbole_ext.ctr.predictor import ClickPredictor
from recbole_ext.display import printable
from recbole_ext.errors import InputError
from recbole_ext.runs.listing import Listing, ListingRun
from recbole_ext.sensing.classifier import Classifier
from recbole_ext.serving.batcher import Batcher
from recbole_ext.serving.messages import (
    ClickAnswer,
    ClickRequest,
    ListAnswer,
    ListRequest,
    SampleAnswer,
    SampleRequest,
)
from recbole_ext.serving.standing_rules import StandingRules


def add_lists(app: FastAPI, opened: ListingRun, standing: StandingRules) -> None:
    batcher, listing = Batcher(opened), Listing(10)
    opened.answer([opened.user_query(user, listing) for user in ["", *opened.users[:16]]])
    with suppress(InputError):  # Some models serve known users only.
        opened.answer([opened.history_query(listing, True, opened.items[:2])])

    @app.post("/recommend", response_model=ListAnswer)
    async def recommend(request: ListRequest) -> JSONResponse:
        """The next items. Unknown items are skipped. An unknown user or an empty history gets recent popularity."""
        always = standing.allowed()
        own = opened.rules.allowed(request.only, request.exclude, request.where)
        given = [mask for mask in (always, own.items) if mask is not None]
        allowed = np.all(given, axis=0) if given else None
        listing = opened.listing(request.k, request.keep_seen, allowed, domain=request.domain)
        if request.user is None:
            query = opened.history_query(listing, True, request.history, request.times, request.events)
        else:
            query = opened.user_query(request.user, listing)
        found = await batcher.answer(query)
        items = [{"item": item, "title": title, "score": round(score, 6)} for item, title, score in found]
        unknown = list(dict.fromkeys([*found.unknown, *own.unknown]))
        doubts = {"warnings": list(map(printable, own.doubts))} if own.doubts else {}
        return JSONResponse({"items": items, "unknown": unknown, "fallback": found.fallback, **doubts})


def add_clicks(app: FastAPI, opened: ClickPredictor) -> None:
    known_users, known_items = set(opened.users), set(opened.items)

    @app.post("/predict", response_model=ClickAnswer)
    def predict(request: ClickRequest) -> Any:
        """The probability that each user clicks the item, if it is the next that they are shown."""
        items = request.items
        users = request.users * len(items) if len(request.users) == 1 else request.users
        if len(users) != len(items):
            raise InputError(f"There are {len(users)} users and {len(items)} items. Give pairs, or one user.")
        known = [place for place, user in enumerate(users) if user in known_users and items[place] in known_items]
        answers = opened.predict([users[place] for place in known], [items[place] for place in known])
        found = dict(zip(known, answers, strict=True))
        unknown = [x for x in users if x not in known_users] + [x for x in items if x not in known_items]
        return {"probabilities": list(map(found.get, range(len(items)))), "unknown": list(dict.fromkeys(unknown))}


def add_samples(app: FastAPI, opened: Classifier) -> None:
    opened.warm_up()

    @app.post("/predict", response_model=SampleAnswer)
    def predict(request: SampleRequest) -> Any:
        """Each sample's most probable class."""
        try:
            samples = np.array(request.samples, np.float64)
        except (ValueError, TypeError, OverflowError):
            raise InputError("The samples should be nested lists of numbers, all of one shape.") from None
        return {"predictions": [one._asdict() for one in opened.predict(samples, request.client)]}
