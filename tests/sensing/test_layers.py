from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from torch import nn
from torch.nn import functional as F

from recbole_ext import ALP
from recbole_ext.ops.transport import best_prototypes, best_tokens, fused_plan, plain_plan, pot_plan
from recbole_ext.sensing.data.loading import load_samples
from recbole_ext.sensing.models.pretraining import MaskedAutoencoder
from recbole_ext.sensing.models.transformer import LightConvolution
from recbole_ext.sensing.strategies.fedali import k_means
from recbole_ext.sensing.task import SensingTask
from tests.sensing.support import AS_PUBLISHED, TINY
from tests.support import assert_same_values_and_gradients, settings_for


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def written_out(tokens, bank, iterations=3):
    """The paper's Q, (tokens, prototypes)."""
    q = (F.normalize(tokens, dim=1) @ F.normalize(bank, dim=1).T / 0.05).exp()
    for _ in range(iterations):
        q = q / q.sum(1, keepdim=True)
        q = q / q.sum(0, keepdim=True)
    return q


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 99))
def test_the_plan_is_the_papers_row_and_column_scaling(tokens, prototypes, seed):
    x, bank = (F.normalize(draw(n, 8, seed=seed + n).double(), dim=1) for n in (tokens, prototypes + 30))
    q = pot_plan(bank, x, 0.05, 3).T * len(bank)
    torch.testing.assert_close(q, written_out(x, bank))
    assert (q >= 0).all() and torch.allclose(q.sum(0), q.new_ones(()))


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0.03, 0.05, 1]), st.integers(1, 5), st.integers(2, 9))
def test_the_fused_plan_and_its_choices_are_pots(tokens, prototypes, epsilon, iterations, width):
    x, bank = F.normalize(draw(tokens, width), dim=1), F.normalize(draw(prototypes, width, seed=1), dim=1)
    plan = fused_plan(bank, x, epsilon, iterations)
    torch.testing.assert_close(
        plan.double(), pot_plan(bank.double(), x.double(), epsilon, iterations), rtol=1e-4, atol=1e-12
    )
    assert torch.equal(best_prototypes(plan), plan.argmax(0))
    assert torch.equal(best_tokens(plan, 1)[0], plan.topk(1).values)


def test_the_fused_layer_is_the_layer_on_pot():
    def run(x, fused):
        torch.manual_seed(0)
        layer = ALP(8, 20, decay=0.5, fused=fused).to(x.dtype)
        return layer(x) + layer.local_bank.sum(0)

    assert_same_values_and_gradients(lambda x: run(x, True), lambda x: run(x, False), [draw(5, 3, 8)])


def test_many_iterations_balance_the_tokens():
    bank, x = (F.normalize(draw(n, 64, seed=n).double(), dim=1) for n in (12, 30))
    assert (pot_plan(bank, x, 0.05, 500).sum(0) * 12).tolist() == pytest.approx([12 / 30] * 30, abs=1e-4)


@given(st.integers(2, 9), st.integers(1, 12), st.integers(0, 99))
def test_a_training_step_is_the_papers_six_steps(batch, prototypes, seed):
    torch.manual_seed(seed)
    layer, x = ALP(8, prototypes, decay=0.7).double(), draw(batch, 3, 8, seed=seed + 1).double().requires_grad_()
    local, fixed, tokens = layer.local_bank.clone(), layer.global_bank.clone(), x.flatten(0, 1)
    q = written_out(tokens.detach(), torch.cat([local, fixed]))
    a, b = layer.glu(fixed[q[:, prototypes:].argmax(1)]).chunk(2, 1)
    expected = F.normalize(0.2 * a * b.sigmoid() + 0.8 * tokens, dim=1).view_as(x)
    for j in range(prototypes):
        weights, best = q[:, j].topk(int(np.ceil(len(tokens) / prototypes)))
        local[j] = 0.7 * local[j] + 0.3 * (weights / weights.sum()) @ tokens[best].detach()
    got, leaves = layer(x), [x, *layer.parameters()]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (got, expected)))
    torch.testing.assert_close(layer.local_bank, local)
    assert torch.equal(layer.global_bank, fixed) and not layer.local_bank.requires_grad
    assert torch.allclose(got.norm(dim=-1), got.new_ones(()))


def test_beta_zero_only_normalises():
    layer, x = ALP(8, 4, beta=0), draw(5, 3, 8)
    layer(x).sin().sum().backward()
    torch.testing.assert_close(layer(x), F.normalize(x, dim=-1))
    assert not layer.glu.weight.grad.any()


def test_inference_changes_nothing_and_reads_one_bank():
    for used, ignored in (("local", "global"), ("global", "local")):
        layer, x = ALP(8, 4, inference_bank=used).eval(), draw(5, 3, 8)
        bank, before = getattr(layer, f"{used}_bank").clone(), layer(x)
        getattr(layer, f"{ignored}_bank").fill_(torch.nan)
        assert torch.equal(layer(x), before) and torch.equal(getattr(layer, f"{used}_bank"), bank)


def test_decay_freezes_or_replaces_the_local_bank():
    frozen, replaced, x = ALP(8, 16, decay=1), ALP(8, 16, decay=0), draw(12, 8)
    before = frozen.local_bank.clone()
    frozen(x), replaced(x)
    assert torch.equal(frozen.local_bank, before)
    assert all(any(torch.allclose(row, token) for token in x) for row in replaced.local_bank)


def test_a_hard_update_averages_the_tokens_that_collide():
    layer = ALP(2, 2, decay=0, update="hard", matching="cosine")
    layer.local_bank.copy_(torch.eye(2))
    layer(torch.tensor([[2.0, 0.0], [4.0, 1.0]]))
    assert layer.local_bank.tolist() == [[3, 0.5], [0, 1]]


def test_the_layer_trains_inside_another_transformer():
    torch.manual_seed(0)
    model = nn.Sequential(ALP(8, 4), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    with torch.autocast("cpu", torch.bfloat16):
        model(draw(3, 5, 8))[..., 0].sum().backward()
    assert model[0].glu.weight.grad.any() and {"0.local_bank", "0.global_bank"} < model.state_dict().keys()
    with pytest.raises(ValueError, match="matching is"):
        ALP(8, 4, matching="nearest")


@given(st.integers(1, 9), st.sampled_from([3, 7, 31]))
def test_the_banded_convolution_is_a_depthwise_one(tokens, length):
    layer = LightConvolution(length)

    def reference(x, kernels):
        weight = kernels.softmax(1).repeat_interleave(3, 0)[:, None]
        return F.conv1d(x.mT, weight, padding="same", groups=12).mT

    def banded(x, kernels):
        return torch.func.functional_call(layer, {"kernels": kernels}, x)

    assert_same_values_and_gradients(banded, reference, [draw(2, tokens, 12), draw(4, length)])


def network_of(settings, shape, classes):
    data = replace(load_samples(settings), x=np.zeros((1, *shape)), classes=list(range(classes)))
    return SensingTask().strategy(settings, data, torch.device("cpu")).model


@pytest.mark.parametrize("shape", [(32, 6), (30, 4), (9, 8, 3)])
@pytest.mark.parametrize(("model", "alone"), [("FedAvg", True), ("FedAli", True), ("FedAli", False)])
def test_only_sinkhorn_lets_batch_mates_change_the_logits(shape, model, alone):
    torch.manual_seed(0)
    settings = settings_for("waves", model, **TINY | AS_PUBLISHED, score_matching="cosine" if alone else "sinkhorn")
    network, x = network_of(settings, shape, 3).eval(), draw(6, *shape)
    assert torch.allclose(network(x), torch.cat([network(one[None]) for one in x]), atol=1e-5) == alone


def test_the_papers_sizes():
    plain, aligned = (network_of(settings_for("waves", m, preset="paper"), (128, 6), 6) for m in ("FedAvg", "FedAli"))
    base, with_glu = (sum(weight.numel() for weight in network.parameters()) for network in (plain, aligned))
    assert (base, with_glu - base, sum(alp.local_bank.numel() for alp in aligned.alps)) == (1_445_918, 444_672, 774_144)
    assert network_of(settings_for("waves", "FedAvg", preset="paper"), (32, 32, 3), 10).patches.count == 64


def test_each_sensor_fills_its_own_half_of_a_token():
    patches, x = network_of(settings_for("waves", "FedAvg", **TINY | AS_PUBLISHED), (32, 6), 3).patches, draw(1, 32, 6)
    changed = patches.embed(patches.cut(x * torch.tensor([1, 1, 1, 2, 2, 2]))) != patches.embed(patches.cut(x))
    assert not changed[..., :8].any() and changed[..., 8:].all()


def test_the_autoencoder_never_sees_what_it_must_guess():
    settings, x = settings_for("waves", "FedAvg", **TINY | AS_PUBLISHED), draw(1, 32, 6).requires_grad_()
    predictions, truth = MaskedAutoencoder(network_of(settings, (32, 6), 3), settings).eval()(x)
    seen, hidden = (torch.autograd.grad(y.square().sum(), x, retain_graph=True)[0] != 0 for y in (predictions, truth))
    assert predictions.shape == (1, 4, 24) and torch.equal(seen, ~hidden)


@given(st.integers(0, 99))
def test_k_means_agrees_with_scikit_learn_and_never_loses_ground(seed):
    points = draw(60, 4, seed=seed).double()
    centres, expected = k_means(points, points[:5]), KMeans(5, init=points[:5].numpy(), n_init=1).fit(points.numpy())
    np.testing.assert_allclose(centres, expected.cluster_centers_, atol=1e-9)
    assert expected.inertia_ <= torch.cdist(points, points[:5]).amin(1).square().sum()


def test_identical_banks_come_back_and_an_empty_cluster_keeps_its_centre():
    bank = draw(6, 4)
    start = torch.cat([bank, torch.full((1, 4), 99.0)])
    torch.testing.assert_close(k_means(bank.repeat(3, 1), start), start)


def test_the_plain_plan_is_pots():
    torch.manual_seed(0)
    prototypes, tokens = (torch.nn.functional.normalize(torch.randn(rows, 8)) for rows in (5, 30))
    torch.testing.assert_close(plain_plan(prototypes, tokens, 0.05, 3), pot_plan(prototypes, tokens, 0.05, 3))


def test_rescaled_tokens_have_the_length_of_a_layer_norms():
    torch.testing.assert_close(ALP(16, 4, rescale=True)(torch.randn(3, 5, 16)).norm(dim=-1), torch.full((3, 5), 4.0))
