"""Requests to sites and their replies, over Flower's grid. A site may come back on a new node at any time."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from recbole_ext.errors import Mismatch, ProcessFailed, quoted
from recbole_ext.progress import Progress

Arrays = dict[str, np.ndarray]
_PAUSE = 0.25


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

    def __init__(self, grid: Grid, hello: Packet, timeout: float, progress: Progress) -> None:
        self._grid, self.hello, self._timeout, self._progress = grid, hello, timeout, progress
        self.met: dict[str, dict[str, Any]] = {}  # The first reply of each site, by its name.
        self._nodes: dict[int, str | None] = {}  # The site of each online node, or None until the node has replied.
        self._greetings: dict[str, int] = {}  # From each unanswered message to its node.

    def _send(self, packet: Packet, node: int) -> str:
        sent = list(self._grid.push_messages([Message(packet.content(), node, MessageType.QUERY)]))
        if not (sent and sent[0]):
            raise ProcessFailed("The SuperLink refused a message. Its log says why.")
        return sent[0]

    def _replies(self, sent: dict[str, Any]) -> Iterator[tuple[Any, Packet | None]]:
        """Takes answered messages out of `sent`, one at a time. None stands for a node that Flower has lost."""
        for message in list(sent):
            for reply in self._grid.pull_messages([message]):
                yield sent.pop(message), None if reply.has_error() else Packet.of(reply.content)

    def _greet(self, strict: bool) -> None:
        online = set(self._grid.get_node_ids())
        self._nodes = {node: site for node, site in self._nodes.items() if node in online}
        self._greetings = {message: node for message, node in self._greetings.items() if node in online}
        for node in online - self._nodes.keys():
            self._nodes[node], self._greetings[self._send(self.hello, node)] = None, node
        for node, reply in self._replies(self._greetings):
            if not reply:
                self._progress.warn(f"Node {node} did not answer as a recx site. Was it started by `recx flower node`?")
                continue
            name, problem = reply.metadata["name"], reply.metadata.get("failed")
            if not problem and self.met.setdefault(name, reply.metadata)["identity"] != reply.metadata["identity"]:
                problem = "Another site has that name. Give each its own --name, and keep its --output folder."
            if not problem:
                self._nodes[node] = name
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

    def ask(self, sites: list[str], request: Callable[[str], Packet], patient: bool) -> Iterator[tuple[str, Packet]]:
        """The replies that come in time. Unless `patient`, offline sites are not waited for once another answers."""
        waiting, deadline, failures = set(sites), time.monotonic() + self._timeout, []
        sent: dict[str, tuple[int, str]] = {}
        asked: set[int] = set()
        retried: set[int] = set()
        answered = False
        while waiting and time.monotonic() < deadline:
            self._greet(strict=False)
            asked &= self._nodes.keys()
            for node, name in self._nodes.items():
                if name in waiting and node not in asked:
                    asked.add(node)
                    sent[self._send(request(name), node)] = node, name
            for (node, name), reply in self._replies(sent):
                if not reply and node in self._nodes and name in waiting:  # Its ClientApp died.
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
                        answered = True
                        yield name, reply
            expected = self._greetings or waiting & set(self._nodes.values())
            if answered and not (expected or patient):
                break
            time.sleep(_PAUSE if waiting else 0)
        failures += [f"The site {quoted(name)} did not answer." for name in sorted(waiting)]
        if failures and not answered:
            raise ProcessFailed(f"{failures[0]} No site is left. When they are back, go on with `recx train --resume`.")
        for failure in failures:
            self._progress.warn(failure)
