import numpy as np
import torch

from recbole_ext.ctr.data import load_clicks
from recbole_ext.federated.job import local_federation
from tests.support import CPU, settings_for

BACKBONES = ["SASRec", "HSTU", "LLaMA"]
TINY = {"embedding_size": 4, "ffn_size": 8, "MAX_ITEM_LIST_LENGTH": 12, "rounds": 2}


def federation(model="MRFF", **options):
    settings = settings_for("clicks", model, **TINY | options)
    torch.manual_seed(0)
    return local_federation(settings, load_clicks(settings), CPU)


def one_upload(fed, clients=range(6), round_=1):
    clients = np.array(clients)
    return fed.strategy.train(fed.strategy.broadcast(fed.server, round_), clients, fed.engine.private_of(clients))[0]
