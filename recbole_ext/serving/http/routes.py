"""What each kind of run answers. Each route is tried once as it is added, so that no request waits for a compiler."""

import asyncio
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from recbole_ext.ctr.predictor import ClickPredictor
from recbole_ext.display import printable
from recbole_ext.errors import BadArgument, Mismatch, RecxError, quoted, some
from recbole_ext.progress import Progress
from recbole_ext.sensing.inference.classifier import Classifier
from recbole_ext.serving.http.messages import (
    ClickAnswer,
    ClickRequest,
    ListAnswer,
    ListRequest,
    SampleAnswer,
    SampleRequest,
)
from recbole_ext.serving.lists import ListingRun, Query, Recommendations

_Waiting = list[tuple[Query, "asyncio.Future[Recommendations]"]]
_CHECK_EVERY = 1.0  # Seconds.


class Batcher:
    """No request waits for others to arrive.

    Scoring runs on the event loop. In a thread, each of its many small operations would wait for the GIL.
    """

    def __init__(self, opened: ListingRun) -> None:
        self._opened = opened
        self._waiting: _Waiting = []

    async def answer(self, query: Query) -> Recommendations:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        self._waiting.append((query, future := loop.create_future()))
        return await future

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._settle([(query, future) for query, future in waiting if not future.cancelled()])

    def _settle(self, waiting: _Waiting) -> None:
        """After a failure the requests are tried one by one, so that none fails for another's fault."""
        try:
            answers = self._opened.answer([query for query, _ in waiting])
        except Exception as error:
            if len(waiting) == 1:
                waiting[0][1].set_exception(error)
            else:
                for one in waiting:
                    self._settle([one])
        else:
            for (_, future), answer in zip(waiting, answers, strict=True):
                future.set_result(answer)


@dataclass(frozen=True)
class RuleFlags:
    """As `recx serve` takes them."""

    only: Path | None = None
    exclude: Path | None = None
    where: tuple[str, ...] = ()
    item_file: Path | None = None
    encoding: str | None = None
    keep_seen: bool | None = None


def _version(path: Path) -> tuple[int, ...] | None:
    """None for a file that is gone, and for a pipe, which is read only once."""
    with suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


class StandingRules:
    """Each file is read again when it changes. If it is then faulty, what it said before stays in force."""

    def __init__(self, opened: ListingRun, flags: RuleFlags, progress: Progress) -> None:
        self._opened, self._where, self._progress, self.keep_seen = opened, flags.where, progress, flags.keep_seen
        opened.encoding = flags.encoding or opened.encoding
        self._files = {key: path for key in ("item_file", "only", "exclude") if (path := getattr(flags, key))}
        self._checked, self._versions = time.monotonic(), {key: _version(path) for key, path in self._files.items()}
        if flags.item_file:
            opened.set_item_table(flags.item_file)
        self._ids = {key: opened.ids_in_rule(self._files.get(key)) for key in ("only", "exclude")}
        self._allowed = opened.allowed(**self._ids, where=self._where)

    def _read_again(self, key: str) -> None:
        opened, ids, path = self._opened, dict(self._ids), self._files[key]
        if key == "item_file":
            opened.set_item_table(path)
        else:
            ids[key] = found = opened.ids_in_rule(path) or []
            if found and not any(opened.knows(item=token) for token in found):  # Such as an error message.
                raise Mismatch(f"{path} has no item that the run knows, only {some(map(quoted, found), 3)}.")
        self._allowed, self._ids = opened.allowed(**ids, where=self._where), ids

    def allowed(self) -> np.ndarray | None:
        """(V) a mask of the items that may be listed now, or None for all."""
        if time.monotonic() - self._checked >= _CHECK_EVERY:
            self._checked, before = time.monotonic(), self._versions
            self._versions = {key: _version(path) for key, path in self._files.items()}
            for key in (key for key in self._files if self._versions[key] != before[key]):
                earlier = self._opened.rules
                try:
                    self._read_again(key)
                    self._progress.note(f"{self._files[key]} has changed, and was read again.")
                except (RecxError, OSError) as error:
                    self._opened.rules = earlier
                    self._progress.warn(f"{error} The earlier rules of that file stay in force.")
        return self._allowed


def add_lists(app: FastAPI, opened: ListingRun, standing: StandingRules) -> None:
    batcher = Batcher(opened)
    opened.warm_up()

    @app.post("/recommend", response_model=ListAnswer)
    async def recommend(request: ListRequest) -> JSONResponse:
        """The next items. Unknown items are skipped. An unknown user or an empty history gets recent popularity."""
        always = standing.allowed()
        own = opened.rules.allowed(request.only, request.exclude, request.where)
        given = [mask for mask in (always, own.items) if mask is not None]
        allowed = np.all(given, axis=0) if given else None
        keep_seen = standing.keep_seen if request.keep_seen is None else request.keep_seen
        listing = opened.listing(request.k, keep_seen, allowed, domain=request.domain)
        if request.user is not None and request.history is None and request.cart is None:
            query = opened.user_query(request.user, listing)
        else:
            new = request.history, request.times, request.events
            query = opened.history_query(listing, True, *new, user=request.user, cart=request.cart)
        found = await batcher.answer(query)
        items = [{"item": item, "title": title, "score": round(score, 6)} for item, title, score in found]
        unknown = list(dict.fromkeys([*found.unknown, *own.unknown]))
        warnings = {"warnings": list(map(printable, own.warnings))} if own.warnings else {}
        return JSONResponse({"items": items, "unknown": unknown, "fallback": found.fallback, **warnings})


def add_clicks(app: FastAPI, opened: ClickPredictor) -> None:
    @app.post("/predict", response_model=ClickAnswer)
    def predict(request: ClickRequest) -> Any:
        """The probability that each user clicks the item, if it is the next that they are shown."""
        items = request.items
        users = request.users * len(items) if len(request.users) == 1 else request.users
        if len(users) != len(items):
            raise BadArgument(f"There are {len(users)} users and {len(items)} items. Give pairs, or one user.")
        known = [place for place, user in enumerate(users) if opened.knows(user, items[place])]
        answers = opened.predict([users[place] for place in known], [items[place] for place in known])
        found = dict(zip(known, answers, strict=True))
        unknown = [x for x in users if not opened.knows(user=x)] + [x for x in items if not opened.knows(item=x)]
        return {"probabilities": list(map(found.get, range(len(items)))), "unknown": list(dict.fromkeys(unknown))}


def add_samples(app: FastAPI, opened: Classifier) -> None:
    opened.warm_up()

    @app.post("/predict", response_model=SampleAnswer)
    def predict(request: SampleRequest) -> Any:
        """Each sample's most probable class."""
        try:
            samples = np.array(request.samples, np.float64)
        except (ValueError, TypeError, OverflowError):
            raise BadArgument("The samples should be nested lists of numbers, all of one shape.") from None
        return {"predictions": [one._asdict() for one in opened.predict(samples, request.client)]}
