"""A stand-in for Flower's grid, with the sites in this process. It records every message."""

import copy
from pathlib import Path

from flwr.app import MessageType
from flwr.supercore.task_identity import TaskIdentity

from recbole_ext.federated.flower.exchange import Packet
from recbole_ext.federated.flower.node import Node
from recbole_ext.federated.flower.site import Site
from recbole_ext.federated.flower.site_folder import SiteFolder

AT_SITES = {"engine": "flower", "flower_address": "127.0.0.1:1", "flower_timeout": 30}


class Grid:
    def __init__(self):
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self.folders, self.nodes, self.requests, self.replies, self._waiting = {}, {}, [], [], {}
        self.before = lambda about, node: None

    def join(self, folder):
        number = 100 + len(self.folders)
        self.folders[number], self.nodes[number] = folder, Node(Site(folder).answer)

    def add(self, name, **settings):
        own = {"dataset": name, "data_path": str(Path("dataset_atomic").absolute())} | settings
        self.join(SiteFolder.for_own_data(Path(f"site-{name}"), name, own))

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        [message] = map(copy.deepcopy, messages)
        node, key = message.metadata.dst_node_id, str(len(self.requests))
        if message.metadata.message_type == MessageType.QUERY:
            self.requests.append(Packet.of(message.content).metadata)
        else:
            self.requests.append({"ask": message.content.config_records["secaggplus_configs"]["stage"]})
        self.before(self.requests[-1], node)
        if node in self.nodes:
            self.replies.append(reply := self.nodes[node].reply(message))
            self._waiting[key] = copy.deepcopy(reply)
        return [key]

    def pull_messages(self, keys):
        return [self._waiting.pop(key) for key in keys if key in self._waiting]

    def packets(self):
        """The replies outside secure aggregation."""
        return [Packet.of(reply.content) for reply in self.replies if reply.metadata.message_type == MessageType.QUERY]
