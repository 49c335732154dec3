"""Every message that leaves a site, beside everything that its clients computed."""

import numpy as np
import pytest
import torch
from flwr.common import bytes_to_ndarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import recbole_ext
from recbole_ext.errors import OverLimit
from recbole_ext.federated.flower import secure
from recbole_ext.federated.messages import Totals
from recbole_ext.sensing.data.loading import load_samples
from tests.federated.flower.grid import AT_SITES
from tests.federated.flower.support import CLICKS, UNSEEDED, write_click_sites, write_sensing_sites
from tests.sensing.support import TINY
from tests.support import settings_for

ABOUT_A_SITE = {"name", "identity", "clients", "trainable", "targets", "layout"}
COUNTS = {"clients that answered", "clients used", "loss", "mebibytes"}


def train_at(grid, model, names, monkeypatch):
    """Returns every client's uploads."""
    uploads, admit = [], Totals.admit
    monkeypatch.setattr(Totals, "admit", lambda self, upload: uploads.append(upload) or admit(self, upload))
    if clicks := model in ("MRFF", "FedSASRec"):
        write_click_sites()
    else:
        write_sensing_sites(load_samples(settings_for("waves", model, **TINY | UNSEEDED)).training_rows())
    for name in names:
        grid.add(name)
    options = (CLICKS if clicks else TINY | UNSEEDED) | AT_SITES | {"flower_sites": len(names)}
    recbole_ext.train(model, "agreed", "run", options)
    return uploads


def is_multiple(sent, own):
    """Whether one is the other, times a number."""
    sent, own = (np.asarray(x, np.float64).ravel() for x in (sent, own))
    return own.any() and sent.any() and np.allclose(sent * (own @ own), own * (sent @ own), rtol=1e-6, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["FedSASRec", "MRFF", "FedAvg", "FedAli", "FedProto", "SCAFFOLD", "FedRidge"])
def test_two_sites_send_only_sums_histograms_and_unnamed_prototypes(model, grid, monkeypatch):
    uploads, packets = train_at(grid, model, "ab", monkeypatch), grid.packets()
    assert len(packets) == len(grid.replies) and all(packet.metadata.keys() <= ABOUT_A_SITE for packet in packets)
    shapes = {}
    for packet in packets:
        assert all(name.startswith(("sums/", "rows/")) for name in packet.arrays)
        assert all(name.endswith("global_bank") for name in packet.section("rows/"))
        for name, value in packet.section("sums/").items():
            # The sites differ in their numbers of clients and cases, so nothing here has a row for each.
            assert shapes.setdefault(name, value.shape) == value.shape
    assert COUNTS - {"loss"} < shapes.keys() and not any(
        "user_embedding" in name or "private" in name for name in shapes
    )
    singles = [row for upload in uploads for rows in (upload.updates | upload.metadata).values() for row in rows]
    # In the first round, FedAli's gate is not used, so every client returns the server's own weights for it.
    for name, sent in ((name, x) for packet in packets for name, x in packet.section("sums/").items()):
        if sent.size > 8 and ".glu." not in name:
            assert not any(is_multiple(sent, own) for own in singles if own.numel() == sent.size), name


def test_fedalis_prototypes_leave_a_site_in_an_order_that_mixes_its_clients(grid, monkeypatch):
    uploads = train_at(grid, "FedAli", "ab", monkeypatch)
    [sent] = (
        [packet for packet in grid.packets() if packet.metadata["name"] == "b" and packet.section("rows/")][-1]
        .section("rows/")
        .values()
    )
    [banks] = (torch.cat([one.updates[name] for one in uploads[-4:]]) for name in uploads[0].updates if "bank" in name)
    owners = torch.cdist(torch.tensor(sent), banks.flatten(0, 1)).argmin(1) // banks.shape[1]
    assert owners.bincount().tolist() == [8] * 4 and (owners.diff() != 0).sum() > 10


@pytest.mark.slow
@pytest.mark.parametrize("model", ["MRFF", "FedAli"])
def test_three_sites_send_their_sums_only_under_masks(model, grid, monkeypatch):
    train_at(grid, model, "acd", monkeypatch)
    assert all(name.endswith("global_bank") for packet in grid.packets() for name in packet.arrays)
    masked = []
    for reply in (reply for reply in grid.replies if reply.metadata.message_type == "train"):
        assert not any(map(len, reply.content.array_records.values()))
        assert not any(x for record in reply.content.metric_records.values() for x in record.values() if x != 1)
        masked += map(bytes_to_ndarray, reply.content.config_records["secaggplus_configs"].get("masked_params", ()))
    shares = np.bincount(np.concatenate(masked) >> 29) / sum(map(len, masked))
    assert len(shares) == 8 and np.abs(shares - 1 / 8).max() < 0.01  # Unmasked, all would lie in the lowest eighth.


@given(arrays(np.float64, (3, 7), elements=st.floats(-4e9, 4e9) | st.floats(-1e-6, 1e-6)))
def test_digits_add_up_to_the_total(sums):
    layout = {"x": [[7], "float64"], "absent": [[2], "int64"]}
    digits = np.array([secure.to_digits({"x": row}, layout) for row in sums])
    assert (digits == digits.round()).all() and np.abs(digits).max() <= 2**21
    found = secure.from_digits(digits.sum(0), layout)
    np.testing.assert_allclose(found["x"], sums.sum(0), atol=2e-10 + 1e-15 * np.abs(sums).max(), rtol=0)
    assert found["absent"].tolist() == [0, 0]


def test_a_sum_beyond_the_range_is_refused_and_not_clipped():
    with pytest.raises(OverLimit):
        secure.to_digits({"x": np.array([5e9])}, {"x": [[1], "float64"]})
