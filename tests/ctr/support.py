import numpy as np
import torch

from recbole_ext.ctr.data import load_clicks
from recbole_ext.federated.job import local_federation
from recbole_ext.federated.messages import Totals
from tests.support import CPU, settings_for

BACKBONES = ["SASRec", "HSTU", "LLaMA"]
TINY = {"embedding_size": 4, "ffn_size": 8, "MAX_ITEM_LIST_LENGTH": 12, "rounds": 2}


def federation(model="MRFF", **options):
    settings = settings_for("clicks", model, **TINY | options)
    torch.manual_seed(0)
    return local_federation(settings, load_clicks(settings), CPU)


def one_upload(fed, clients=range(6), round_=1):
    clients = np.array(clients)
    return fed.strategy.upload(fed.strategy.broadcast(fed.server, round_), clients, fed.engine.private_of(clients))[0]


def server_after(fed, *uploads):
    """The server's next state and its logs, had these uploads come."""
    totals = Totals()
    for upload in uploads:
        fed.strategy.upload = lambda broadcast, clients, private, upload=upload: (upload, private)
        clients = upload.clients.numpy()
        fed.strategy.train(fed.strategy.broadcast(fed.server, 1), clients, fed.engine.private_of(clients), totals)
        del fed.strategy.upload
    return fed.strategy.next_server(fed.server, totals, 1, None)
