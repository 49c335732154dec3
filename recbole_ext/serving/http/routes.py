"""What each kind of run answers."""

import asyncio
from typing import Any

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from recbole_ext.display import printable
from recbole_ext.errors import BadArgument, NoData, NotFound, Unsupported
from recbole_ext.serving.http import messages
from recbole_ext.serving.http.service import Loaded, Service
from recbole_ext.serving.journal import Event
from recbole_ext.serving.lists import Query, Recommendations
from recbole_ext.serving.rules import Allowed

ABOUT = "recx.about"  # In a request's scope: what the request log says of it, beside its path and status.


def _current(service: Service, request: Request) -> Loaded:
    loaded = service.current
    request.scope[ABOUT] = {"run": loaded.name}
    loaded.catch_up()
    return loaded


def _allowed(loaded: Loaded, body: messages.RuledRequest) -> Allowed:
    """By the standing rules and the request's own."""
    always, own = loaded.standing.allowed(), loaded.opened.rules.allowed(body.only, body.exclude, body.where)
    return own._replace(items=always if own.items is None else own.items if always is None else own.items & always)


def _listed(found: Recommendations, rules: Allowed, request: Request) -> JSONResponse:
    about = request.scope[ABOUT]
    about |= {"items": [entry.item for entry in found], "fallback": found.fallback}
    answer = {
        "items": [entry._asdict() | {"score": round(entry.score, 6)} for entry in found],
        "unknown": list(dict.fromkeys([*found.unknown, *rules.unknown])),
        "fallback": found.fallback,
        "run": about["run"],
    }
    return JSONResponse(answer | ({"warnings": list(map(printable, rules.warnings))} if rules.warnings else {}))


def add_lists(app: FastAPI, service: Service) -> None:
    flags = service.options.rules

    @app.post("/recommend", response_model=messages.ListAnswer)
    async def recommend(body: messages.ListRequest, request: Request) -> JSONResponse:
        """The next items. Unknown items are skipped. An unknown user or an empty history gets recent popularity."""
        opened = (loaded := _current(service, request)).opened
        rules, diversity = _allowed(loaded, body), flags.diversity if body.diversity is None else body.diversity
        reserve = flags.reserve if body.reserve is None else body.reserve
        shaping, warnings = opened.shaping(flags.boost if body.boost is None else body.boost, reserve, diversity)
        keep_seen = flags.keep_seen if body.keep_seen is None else body.keep_seen
        listing = opened.listing(body.k, keep_seen, rules.items, False, body.domain, shaping, body.explain)
        if body.user is not None and body.history is None and body.cart is None:
            query = opened.user_query(body.user, listing)
        else:
            new = body.history, body.times, body.events
            query = opened.history_query(listing, True, *new, user=body.user, cart=body.cart)
        found = await loaded.batcher.answer(query)
        request.scope[ABOUT]["user"] = body.user
        service.metrics.note_list(
            body.user if loaded.journal else None, (entry.item for entry in found), found.fallback
        )
        return _listed(found, rules._replace(warnings=[*rules.warnings, *warnings]), request)

    @app.post("/similar", response_model=messages.ListAnswer)
    async def similar(body: messages.SimilarRequest, request: Request) -> JSONResponse:
        """The items that are most like one. An item that the model has not learned gets recent popularity."""
        opened = (loaded := _current(service, request)).opened
        rules = _allowed(loaded, body)
        try:
            [(_, found)] = opened.nearest([body.item], body.k, rules.items)
        except (NotFound, NoData):
            others = opened.rules.allowed(None, [body.item], None).items
            listing = opened.listing(body.k, True, others if rules.items is None else others & rules.items)
            found = await loaded.batcher.answer(
                Query(listing, unknown=() if opened.knows(item=body.item) else (body.item,))
            )
        return _listed(found, rules, request)

    @app.post("/events", response_model=messages.EventsAnswer)
    async def events(body: messages.EventsRequest, request: Request) -> JSONResponse:
        """The answer comes once they are on the disk. After an error, none of them has been added."""
        if not (journal := (loaded := _current(service, request)).journal):
            raise Unsupported("This server has nowhere to keep events. Start it with --events FILE.")
        given = [Event(one.user, one.item, one.time, one.event, one.id) for one in body.events]
        added, file = journal.append(list(loaded.opened.live.completed(given)))
        await asyncio.to_thread(journal.sync, file)
        service.metrics.events.inc(added)
        request.scope[ABOUT] |= {"added": added, "duplicates": len(given) - added}
        return JSONResponse(request.scope[ABOUT])


def add_clicks(app: FastAPI, service: Service) -> None:
    @app.post("/predict", response_model=messages.ClickAnswer)
    def predict(body: messages.ClickRequest, request: Request) -> Any:
        """The probability that each user clicks the item, if it is the next that they are shown."""
        opened, items = _current(service, request).opened, body.items
        users = body.users * len(items) if len(body.users) == 1 else body.users
        if len(users) != len(items):
            raise BadArgument(f"There are {len(users)} users and {len(items)} items. Give pairs, or one user.")
        known = [place for place, user in enumerate(users) if opened.knows(user, items[place])]
        answers = opened.predict([users[place] for place in known], [items[place] for place in known])
        found = dict(zip(known, answers, strict=True))
        unknown = [x for x in users if not opened.knows(user=x)] + [x for x in items if not opened.knows(item=x)]
        probabilities = list(map(found.get, range(len(items))))
        return {"probabilities": probabilities, "unknown": list(dict.fromkeys(unknown)), "run": opened.name}


def add_samples(app: FastAPI, service: Service) -> None:
    @app.post("/predict", response_model=messages.SampleAnswer)
    def predict(body: messages.SampleRequest, request: Request) -> Any:
        """Each sample's most probable class."""
        opened = _current(service, request).opened
        try:
            samples = np.array(body.samples, np.float64)
        except (ValueError, TypeError, OverflowError):
            raise BadArgument("The samples should be nested lists of numbers, all of one shape.") from None
        return {"predictions": [one._asdict() for one in opened.predict(samples, body.client)], "run": opened.name}
