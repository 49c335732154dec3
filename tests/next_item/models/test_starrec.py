"""The properties particular to STAR-Rec. Those that every model has are in test_contract.py."""

import pytest
import torch
from torch.nn import functional as F

from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.starrec import Experts, Similarity, diversity_loss
from recbole_ext.ops.attention import reference_attention
from recbole_ext.ops.layout import Layout
from tests.support import small_model

HISTORIES = [[3, 1, 4, 15, 5, 9], [2, 7], [8]]


def scores(model, histories=HISTORIES):
    return model.scorer()(Batch.of_histories(histories))


@pytest.mark.parametrize(("layers", "same"), [(1, True), (2, False)])
def test_the_causal_mask_changes_the_read_out_only_with_several_layers(layers, same):
    causal, open_ = (small_model("STARRec", n_layers=layers, causal_attention=flag) for flag in (True, False))
    assert torch.allclose(scores(causal), scores(open_), atol=1e-5) == same


def test_similarity_with_a_zero_gate_is_a_thresholded_cosine():
    similarity = Similarity(4, 2, "paper", 0.0)
    torch.nn.init.zeros_(similarity.gate.weight), torch.nn.init.zeros_(similarity.gate.bias)
    x = torch.tensor([[1.0, 0, 0, 0], [-1, 0, 0, 0], [3, 4, 0, 0], [0, 0, 1, 0]], requires_grad=True)
    [s] = similarity(x, Layout([4]))
    expected = torch.tensor([[1, 0.01, 0.6, 0], [0.01, 1, 0.01, 0], [0.6, 0.01, 1, 0], [0, 0, 0, 1]])
    torch.testing.assert_close(s, expected.expand(1, 2, 4, 4))
    assert not torch.autograd.grad(s[0, 0, 0, 1], x)[0].any()


def test_attention_follows_the_equations():
    attention = small_model("STARRec").layers[0].attention
    torch.nn.init.normal_(attention.mix_logits)
    x, heads = torch.randn(5, 16), []
    for h, (q, k, v) in enumerate(zip(*(part.unbind(1) for part in attention.split_heads(x)), strict=True)):
        m = x * attention.similarity.gate(x)[:, 16 * h : 16 * h + 16].sigmoid()
        s = F.cosine_similarity(x[:, None], m[None], dim=-1)
        w = attention.mix_logits[:, h].softmax(0)
        logits = (w[0] * q @ k.T + w[1] * torch.where(s >= 0, s, 0.01)) / 8**0.5
        heads.append(logits.masked_fill(torch.ones(5, 5).triu(1).bool(), -torch.inf).softmax(-1) @ v)
    o = torch.cat(heads, 1)
    torch.testing.assert_close(attention(x, Layout([5])), attention.output(o * F.silu(attention.output_gate(o))))


def test_with_no_weight_on_similarity_it_is_ordinary_attention():
    attention = small_model("STARRec", output_gate=False).layers[0].attention
    attention.mix_logits.data[1] = -torch.inf
    x, layout = torch.randn(9, 16), Layout([6, 3])
    q, k, v = attention.split_heads(x)
    plain = reference_attention(q / 8**0.5, k, v, layout, causal=True)
    torch.testing.assert_close(attention(x, layout), attention.output(plain.flatten(1)))


@pytest.mark.parametrize(
    ("gates", "expected"),
    [(torch.eye(4).repeat(2, 1), 0), (torch.full((8, 4), 0.25), 3 / 16), (torch.eye(4)[[0] * 8], 3 / 4)],
)
def test_diversity_loss(gates, expected):
    assert diversity_loss(gates).item() == pytest.approx(expected)


def test_the_diversity_loss_is_added_with_its_weight():
    layout = Layout([3])
    batch = Batch(layout, torch.tensor([1, 2, 3]), torch.arange(3), torch.tensor([2, 3, 4]))
    plain, weighted = (small_model("STARRec", diversity_weight=w).batch_loss(batch) for w in (0, 2))
    torch.testing.assert_close(weighted.total, plain.total + 2 * plain.logs["diversity_loss"])
    assert plain.logs["expert_load"].sum().item() == pytest.approx(1)


def test_experts_equal_a_weighted_sum_of_separate_networks():
    experts, x = Experts(4, 6, 3), torch.randn(5, 4)
    torch.nn.init.normal_(experts.down_bias)
    mixed, gates = experts(x)
    hidden, downs = F.gelu(experts.up(x)).chunk(3, 1), experts.down.weight.chunk(3, 1)
    separate = [F.linear(hidden[e], downs[e], experts.down_bias[e]) for e in range(3)]
    torch.testing.assert_close(mixed, sum(gates[:, e, None] * separate[e] for e in range(3)))


def test_with_equal_experts_the_router_does_not_matter():
    model = small_model("STARRec")
    experts = model.layers[0].experts
    experts.up.weight.data = experts.up.weight.data[:64].repeat(4, 1)
    experts.down.weight.data = experts.down.weight.data[:, :64].repeat(1, 4)
    before = scores(model)
    torch.nn.init.normal_(experts.router.weight)
    torch.testing.assert_close(scores(model), before)


def test_the_dense_control_has_about_the_experts_size():
    sizes = [
        sum(p.numel() for p in small_model("STARRec", feed_forward=kind).layers.parameters())
        for kind in ("experts", "dense")
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_without_mamba_or_positions_only_the_last_item_has_a_place():
    model = small_model("STARRec")
    ordered, permuted = [[1, 2, 3, 4, 5]], [[4, 2, 1, 3, 5]]
    assert not torch.allclose(scores(model, ordered), scores(model, permuted), atol=1e-3)
    model.layers[0].fusion_logits.data[0] = -torch.inf
    torch.testing.assert_close(scores(model, ordered), scores(model, permuted))
