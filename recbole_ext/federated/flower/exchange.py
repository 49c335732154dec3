"""Requests to sites and their replies, over Flower's grid. A site may come back on a new node at any time."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from recbole_ext.errors import Mismatch, ProcessFailed, quoted
from recbole_ext.progress import Progress

Arrays = dict[str, np.ndarray]
SUMS, ROWS = "sums/", "rows/"  # In a reply: the two parts of a site's `Totals`.
_PAUSE = 0.05


@dataclass(frozen=True)
class Packet:
    """One Flower message: a little JSON, and arrays as safetensors. Reading it never executes code."""

    metadata: dict[str, Any]
    arrays: Arrays = field(default_factory=dict)

    def section(self, prefix: str) -> Arrays:
        return {name.removeprefix(prefix): value for name, value in self.arrays.items() if name.startswith(prefix)}

    def content(self) -> RecordDict:
        """All arrays travel as one, because Flower makes two requests for each."""
        joined = safetensors.numpy.save({name: np.asarray(value, order="C") for name, value in self.arrays.items()})
        arrays = ArrayRecord({"safetensors": Array(np.frombuffer(joined, np.uint8))})
        return RecordDict({"metadata": ConfigRecord({"json": json.dumps(self.metadata)}), "arrays": arrays})

    @classmethod
    def of(cls, content: RecordDict) -> "Packet":
        joined = content.array_records["arrays"]["safetensors"].numpy().tobytes()
        return cls(json.loads(str(content.config_records["metadata"]["json"])), safetensors.numpy.load(joined))


def as_arrays(tensors: dict[str, Any], prefix: str = "") -> Arrays:
    return {prefix + name: value.cpu().numpy() for name, value in tensors.items()}


class Exchange:
    """The server's connection to the sites. It tracks which node serves each site, and retries lost requests."""

    def __init__(
        self, grid: Grid, hello: Packet, timeout: float, progress: Progress, watch: Callable[[], None]
    ) -> None:
        """`watch` is called all the time while sites are waited for."""
        self._grid, self.hello, self._timeout, self._progress, self._watch = grid, hello, timeout, progress, watch
        self._lost: set[str] = set()
        self.met: dict[str, dict[str, Any]] = {}  # The first reply of each site, by its name.
        self._nodes: dict[int, str | None] = {}  # The site of each online node, or None until the node has replied.
        self._greetings: dict[str, int] = {}  # From each unanswered message to its node.

    def _send(self, message: Message) -> str:
        sent = list(self._grid.push_messages([message]))
        if not (sent and sent[0]):
            raise ProcessFailed("The SuperLink refused a message. Its log says why.")
        return sent[0]

    def _query(self, packet: Packet, node: int) -> str:
        return self._send(Message(packet.content(), node, MessageType.QUERY))

    def _replies(self, sent: dict[str, Any]) -> Iterator[tuple[Any, Message]]:
        """Takes answered messages out of `sent`, one at a time. For a lost node, Flower answers with an error."""
        for message in list(sent):
            for reply in self._grid.pull_messages([message]):
                yield sent.pop(message), reply

    def _packets(self, sent: dict[str, Any]) -> Iterator[tuple[Any, Packet | None]]:
        return ((key, None if reply.has_error() else Packet.of(reply.content)) for key, reply in self._replies(sent))

    def _online(self) -> set[int]:
        """Forgets the nodes that are gone, and reports their sites."""
        self._watch()
        online, before = set(self._grid.get_node_ids()), {site for site in self._nodes.values() if site}
        self._nodes = {node: site for node, site in self._nodes.items() if node in online}
        self._greetings = {message: node for message, node in self._greetings.items() if node in online}
        for name in sorted(before - {*self._nodes.values()}):
            self._lost.add(name)
            self._progress.warn(
                f"The site {quoted(name)} is lost. It rejoins when its node is back, with its --output."
            )
        return online

    def _greet(self, strict: bool) -> None:
        for node in self._online() - self._nodes.keys():
            self._nodes[node], self._greetings[self._query(self.hello, node)] = None, node
        for node, reply in self._packets(self._greetings):
            if not reply:
                self._progress.warn(f"Node {node} did not answer as a recx site. Was it started by `recx flower node`?")
                continue
            name, problem = reply.metadata["name"], reply.metadata.get("failed")
            if not problem and self.met.setdefault(name, reply.metadata)["identity"] != reply.metadata["identity"]:
                problem = "Another site has that name. Give each its own --name, and keep its --output folder."
            if not problem:
                self._nodes[node] = name
                if name in self._lost:
                    self._lost.remove(name)
                    self._progress.note(f"The site {quoted(name)} has rejoined.")
            elif strict:
                raise Mismatch(f"The site {quoted(name)} cannot take part. {problem}")
            else:
                self._progress.warn(f"The site {quoted(name)} cannot take part. {problem}")

    def gather(self, count: int) -> None:
        deadline = time.monotonic() + self._timeout
        while len(self.met) < count:
            if time.monotonic() > deadline:
                raise ProcessFailed(f"Only {len(self.met)} of {count} sites joined within flower_timeout seconds.")
            self._greet(strict=True)
            time.sleep(_PAUSE)

    def send_and_receive(self, messages: Iterable[Message]) -> list[Message]:
        """As Flower's own, which asks only every three seconds, and would wait for a node that is lost."""
        sent = {self._send(message): message.metadata.dst_node_id for message in messages}
        deadline, replies = time.monotonic() + self._timeout, list[Message]()
        while {*sent.values()} & self._online() and time.monotonic() < deadline:
            replies += (reply for _, reply in self._replies(sent))
            time.sleep(_PAUSE if sent else 0)
        return replies

    def ask(
        self, sites: list[str], request: Callable[[str], Packet], patient: bool, least: int
    ) -> Iterator[tuple[str, int, Packet]]:
        """The replies that come in time, each with its site and its node. There are at `least` so many.

        Unless `patient`, offline sites are not waited for once that many have answered.
        """
        waiting, deadline, failures = set(sites), time.monotonic() + self._timeout, []
        sent: dict[str, tuple[int, str]] = {}
        asked: set[int] = set()
        retried: set[int] = set()
        answered = 0
        while waiting and time.monotonic() < deadline:
            self._greet(strict=False)
            asked &= self._nodes.keys()
            for node, name in self._nodes.items():
                if name in waiting and node not in asked:
                    asked.add(node)
                    sent[self._query(request(name), node)] = node, name
            for (node, name), reply in self._packets(sent):
                if not reply and node in self._nodes and name in waiting:  # Its worker died.
                    if node in retried:
                        waiting.remove(name)
                        failures.append(f"The site {quoted(name)} crashed twice. Its log says why.")
                    retried.add(node)
                    asked.discard(node)
                elif reply and name in waiting:
                    waiting.remove(name)
                    if "failed" in reply.metadata:
                        failures.append(f"The site {quoted(name)} failed. {reply.metadata['failed']}")
                    else:
                        answered += 1
                        yield name, node, reply
            expected = self._greetings or waiting & set(self._nodes.values())
            if answered >= least and not (expected or patient):
                break
            time.sleep(_PAUSE if waiting else 0)
        silent = {name: f"The site {quoted(name)} did not answer." for name in sorted(waiting)}
        if answered < least:
            left = "One site is left, and no total could hide its sums" if answered else "No site is left"
            advice = "When the others are back, go on with `recx train --resume`."
            raise ProcessFailed(f"{[*failures, *silent.values()][0]} {left}.", advice)
        for failure in [*failures, *(text for name, text in silent.items() if name not in self._lost)]:
            self._progress.warn(failure)
