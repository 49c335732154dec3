"""Scores the requests that arrive together as one batch."""

import asyncio

from recbole_ext.serving.lists import ListingRun, Query, Recommendations

_TURNS = 4  # Of the event loop before a batch: the last answers go out, and the requests that have come are read.
_Waiting = list[tuple[Query, "asyncio.Future[Recommendations]"]]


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
            loop.call_soon(self._flush, _TURNS)
        self._waiting.append((query, future := loop.create_future()))
        return await future

    def _flush(self, turns: int) -> None:
        if turns:
            asyncio.get_running_loop().call_soon(self._flush, turns - 1)
            return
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
