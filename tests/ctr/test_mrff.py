from dataclasses import replace

import numpy as np
import pytest
import torch

from recbole_ext.ctr.data import ClickBatches, ClickSummaries
from recbole_ext.ctr.layers import ClientWeights, no_dropout
from recbole_ext.ctr.mrff import MRFF, balance_loss
from recbole_ext.ctr.training import SHARES, fresh_adam_step
from recbole_ext.data.dataset import Split
from recbole_ext.data.view import model_arguments
from recbole_ext.errors import BadModel
from recbole_ext.ops.dropout import keyed_dropout
from tests.ctr.support import BACKBONES, federation, one_upload
from tests.support import CPU, in_memory, settings_for


def own_weights(model):
    return ClientWeights(dict(model.named_parameters()))


def some_batch(fed, clients=(0, 3, 9)):
    return fed.strategy.batches.before(fed.strategy.last_target[list(clients)])


@pytest.mark.parametrize(
    ("name", "options", "total", "active"),
    [("FedSASRec", {}, 42_681, 42_681), ("MRFF", {}, 80_961, 52_737), ("FedSASRec", {"ffn_size": 100}, 52_769, 52_769)],
)
def test_the_papers_parameter_counts(name, options, total, active):
    tables = {"item_features": [3, 31, 38, 293, 404, 46], "user_features": [8, 3, 7, 4]}
    data = in_memory([[1, 1]]).with_columns(
        **{key: np.outer([0, 1], np.array(rows) - 1) for key, rows in tables.items()}
    )
    model = MRFF(*model_arguments(settings_for(model=name, preset="paper", **options), data, CPU))
    sizes = {key: weight.numel() for key, weight in model.named_parameters()}
    assert sum(sizes.values()) == total
    assert sum(size // 4 if model.sequence_users[key] == "group" else size for key, size in sizes.items()) == active


def test_a_private_part_that_the_model_lacks_is_refused():
    fed = federation()
    fed.strategy.model.private = ("stray",)
    with pytest.raises(BadModel, match="'stray', which is no module"):
        fed.strategy.model.classify(fed.settings)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_only_the_chosen_group_gets_a_gradient_and_clicks_never_train_the_gate(backbone):
    for routing in ("gate", "straight_through"):
        fed = federation(backbone=backbone, routing=routing)
        model = fed.strategy.model
        losses, encoded = model.click_losses(own_weights(model), some_batch(fed, [3]), no_dropout)
        losses.sum().backward()
        for block, group in zip(model.blocks, encoded.groups[0], strict=True):
            assert block.group_ffn.up.weight.grad.flatten(1).any(1).tolist() == [g == group for g in range(4)]
            assert (block.gate.weight.grad is not None) == (routing == "straight_through")


def test_the_balance_loss():
    logits = torch.randn(3, 2, 4, requires_grad=True)
    probabilities, uniform, first = logits.softmax(-1), torch.full((2, 4), 0.25), torch.eye(4)[[0, 0]]
    even = balance_loss(uniform, probabilities, probabilities.argmax(-1), "paper")
    torch.testing.assert_close(even, torch.full((3,), 2.0))
    assert torch.autograd.grad(even.sum(), logits, retain_graph=True)[0].abs().max() < 1e-6
    assert balance_loss(first, first[None], torch.zeros(1, 2).long(), "paper") == 8
    torch.testing.assert_close(
        balance_loss(uniform, probabilities, probabilities.argmax(-1), "code"), probabilities.amax(-1).sum(1)
    )


@pytest.mark.parametrize("weight", [0, 0.1])
def test_only_the_balance_term_moves_the_gate(weight):
    fed = federation(balance_weight=weight)
    assert not one_upload(fed).updates["blocks.0.gate.weight"].any()  # There are no shares before the first round.
    fed.server[SHARES] = torch.eye(4)[[0, 0]]
    assert one_upload(fed).updates["blocks.0.gate.weight"].any() == bool(weight)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_position_ignores_later_inputs_and_padding(backbone):
    fed = federation(backbone=backbone, routing="random")
    model, batch = fed.strategy.model, some_batch(fed)
    changed = replace(batch, items=torch.cat([batch.items[:, :3], batch.items[:, 3:] % 12 + 1], 1))
    before, after = (model.encode(own_weights(model), b).states for b in (batch, changed))
    torch.testing.assert_close(before[:, :3], after[:, :3])
    assert not torch.allclose(before[:, 3], after[:, 3], atol=1e-3)
    alone = model.encode(own_weights(model), some_batch(fed, [0])).states
    assert alone.shape[1] < before.shape[1]
    torch.testing.assert_close(alone[0], before[0, : alone.shape[1]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_one_group_and_a_silent_private_layer_is_the_baseline(backbone):
    fed, plain = federation(backbone=backbone, n_groups=1), federation(f"Fed{backbone}").strategy.model
    model, weights = fed.strategy.model, fed.strategy.model.state_dict()
    for name, value in weights.items():
        value *= "private_ffn.down" not in name
    renamed = {n.replace("group_ffn", "public_ffns.0"): v[0] if "group_ffn" in n else v for n, v in weights.items()}
    plain.load_state_dict({name: renamed[name] for name in plain.state_dict()})
    torch.testing.assert_close(*(m.last_logits(own_weights(m), some_batch(fed)) for m in (model, plain)))


def test_the_attention_is_pytorchs():
    fed = federation()
    model, h = fed.strategy.model, torch.randn(1, 5, 8)
    mixer, theirs = model.blocks[0].mixer, torch.nn.MultiheadAttention(8, 1, batch_first=True)
    theirs.in_proj_weight.data, theirs.out_proj.weight.data = (
        torch.cat([mixer.query.weight, mixer.key_value.weight]),
        mixer.output.weight,
    )
    expected = mixer.after(
        mixer.before(h) + theirs(mixer.before(h), h, h, attn_mask=torch.ones(5, 5).triu(1).bool())[0]
    )
    torch.testing.assert_close(
        mixer(own_weights(model), "blocks.0.mixer", h, no_dropout)[0], expected, atol=1e-4, rtol=1e-4
    )


def test_a_clients_step_is_a_fresh_adams():
    weight = torch.zeros(4, requires_grad=True)
    weight.grad = torch.tensor([3.0, -1e-8, 0, 1e-3])
    torch.optim.Adam([weight], 0.1).step()
    torch.testing.assert_close(fresh_adam_step(weight.grad, 0.1), weight.detach())


def test_summaries_equal_a_plain_loop():
    clicks = np.random.default_rng(0).integers(2, size=50)
    faded = np.zeros(2)
    for click in clicks[20:31]:
        faded = np.array([0.9, 0.6]) * faded + np.array([0.1, 0.4]) * (2 * click - 1)
    rate = (clicks[20:31].sum() + 2.5) / 16
    assert ClickSummaries(clicks).over(np.array(20), np.array(31)) == pytest.approx(
        [np.log(rate / (1 - rate)), *faded], abs=1e-6
    )


def test_a_prediction_never_reads_its_own_label_or_one_from_the_same_moment():
    data = in_memory([[1, 2, 3, 4, 5]]).with_columns(tied=np.array([0, 0, 0, 0, 1], bool))

    def seen(*clicks):
        batch = ClickBatches(data.with_columns(clicks=np.array(clicks)), 9, CPU).before(data.targets(Split.TEST))
        return batch.last(batch.summaries)

    assert torch.equal(seen(1, 0, 1, 0, 0), seen(1, 0, 1, 1, 1)) and not torch.equal(
        seen(1, 0, 1, 0, 0), seen(1, 0, 0, 0, 0)
    )


def keyed_mask(keys, site, rows, columns, p):
    return keyed_dropout(torch.ones(len(keys), rows, columns), torch.from_numpy(keys), site, p)


def test_keyed_masks_are_independent_and_ignore_their_size():
    keys = np.array([5, 6, 2**61])
    dropped = (keyed_mask(keys, 1, 200, 100, 0.5) == 0).float()
    others = [dropped.roll(1, axis) for axis in range(3)] + [(keyed_mask(keys, 2, 200, 100, 0.5) == 0).float()]
    assert all(abs((dropped * other).mean() - 0.25) < 0.01 for other in others)
    assert torch.equal(keyed_mask(keys[1:], 1, 7, 9, 0.5), keyed_mask(keys, 1, 200, 100, 0.5)[1:, :7, :9])
