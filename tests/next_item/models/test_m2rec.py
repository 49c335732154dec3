"""The properties particular to M2Rec. Those that every model has are in test_contract.py."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import recbole_ext
from recbole_ext.data.dataset import SECONDS
from recbole_ext.errors import BadSetting
from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.m2rec import FourierFilter, TimeFilter, channel_low_pass
from scripts.benchmarks.synthetic import weekly_habits, write_log
from tests.support import (
    HEADER,
    SMALL,
    assert_same_values_and_gradients,
    recx,
    recx_json,
    refused,
    small_model,
    write_file,
)

DAY = 86_400.0


def at_times(batch, seconds):
    return replace(batch, columns={SECONDS: seconds})


BATCH = at_times(Batch.of_histories([[3, 1, 4, 15, 5], [2, 7]]), DAY * np.array([0, 1, 1, 2.5, 9, 4, 40]) + 1.7e9)


def of_lengths(*lengths):
    return Batch.of_histories([[1] * length for length in lengths])


@pytest.mark.parametrize("length", [7, 8])
def test_a_circular_filter_that_keeps_everything_is_the_identity(length):
    signal = torch.randn(length + 3, 2)
    torch.testing.assert_close(FourierFilter(2, length, 0.5, circular=True)(signal, of_lengths(length, 3)), signal)


@pytest.mark.parametrize(("bin_", "gain"), [(0, 1), (5, 1), (6, 0), (25, 0)])
def test_it_keeps_a_cosine_up_to_the_cut_off(bin_, gain):
    wave = torch.cos(2 * math.pi * bin_ * torch.arange(50.0) / 50)[:, None]
    torch.testing.assert_close(
        FourierFilter(1, 50, 0.1, circular=True)(wave, of_lengths(50)), gain * wave, atol=1e-4, rtol=0
    )


def test_the_circular_filter_weighs_the_next_item_almost_as_the_current_one():
    kernel = FourierFilter(1, 50, 0.1, circular=True).kernel()[:, 0]
    assert [kernel[0].item(), kernel[-1].item()] == pytest.approx([0.220, 0.203], abs=1e-3)


def test_the_causal_filter_is_the_direct_sum_and_the_circular_one_at_each_prefixs_end():
    causal, circular = (FourierFilter(3, 9, 0.3, circular=flag) for flag in (False, True))
    circular.weight.data = causal.weight.data = torch.randn_like(causal.weight)
    signal, kernel = torch.randn(9, 3), causal.kernel()
    filtered = causal(signal, of_lengths(9)) - signal
    for t in range(9):
        torch.testing.assert_close(filtered[t], sum(kernel[t - s] * signal[s] for s in range(t + 1)))
        torch.testing.assert_close(filtered[t], circular(signal[: t + 1], of_lengths(t + 1))[t])


@pytest.mark.slow
def test_the_circular_mode_is_refused_in_one_pass_and_never_given_its_target(cycle):
    options = SMALL | {"filter_mode": "circular", "use_text": False, "epochs": 1}
    with pytest.raises(BadSetting, match="would show it its targets"):
        recbole_ext.train("M2Rec", cycle, "run", options | {"train_mode": "one_pass"})
    assert recbole_ext.train("M2Rec", cycle, "run", options)["train_mode"] == "prefix"


def with_weights_of(model):
    plain = small_model("Mamba4Rec")
    plain.load_state_dict({name: model.state_dict()[name] for name in plain.state_dict()})
    return plain


def test_without_its_three_ideas_it_is_mamba4rec():
    model = small_model("M2Rec", scan_norm=False, text_in_items=False, text_fusion="output")
    model.layers[0].mamba.filter.weight.data.zero_()
    model.gate.weights.data = torch.tensor([0.0, 1.0])
    torch.testing.assert_close(model.scorer()(BATCH), with_weights_of(model).scorer()(BATCH))


def test_the_channel_filter_is_mamba4rec_with_another_step_matrix():
    model = small_model("M2Rec", filter_mode="channel", use_text=False)
    plain = with_weights_of(model)
    assert not torch.allclose(model.scorer()(BATCH), plain.scorer()(BATCH), atol=1e-4)
    step = plain.layers[0].mamba.dt_proj.weight
    step.data = channel_low_pass(32, 0.1) @ step.data
    torch.testing.assert_close(model.scorer()(BATCH), plain.scorer()(BATCH))


def test_the_channel_matrix():
    matrix, angle = channel_low_pass(128, 0.1), 2 * math.pi * (torch.arange(128.0)[:, None] - torch.arange(128.0)) / 128
    expected = (1 + 2 * sum(torch.cos(k * angle) for k in range(1, 12)) + torch.cos(12 * angle)) / 128
    torch.testing.assert_close(matrix, expected)
    assert (torch.linalg.matrix_rank(matrix), round(matrix.trace().item(), 3)) == (25, 24)


def test_the_gate_projection_and_filter_learn_and_the_text_does_not():
    model = small_model("M2Rec", text_fusion="output")
    model.batch_loss(replace(BATCH, targets=torch.tensor([1, 2]))).total.backward()
    assert model.gate.weights.grad.all() and model.text_branch.linear.weight.grad.all()
    weight = model.layers[0].mamba.filter.weight.grad
    assert weight[..., 0].all() and weight[1:].all()  # A constant has no imaginary part.
    assert not model.text_branch.text.requires_grad


@pytest.mark.parametrize("mode", ["causal", "circular", "channel", "time"])
def test_a_shift_in_time_changes_nothing_and_a_stretch_only_the_time_mode(mode):
    scorer = small_model("M2Rec", filter_mode=mode).scorer()
    assert torch.equal(scorer(BATCH), scorer(at_times(BATCH, BATCH.seconds + 123_456_789)))
    assert torch.allclose(scorer(BATCH), scorer(at_times(BATCH, BATCH.seconds * 3)), atol=1e-4) == (mode != "time")


@pytest.mark.parametrize("gaps", [[0, 0.3, 7, 1, 0, 29], [0] * 6, [3650] * 6], ids=["mixed", "zero", "ten years"])
def test_the_time_filters_recurrence_equals_its_direct_sum(gaps):
    torch.manual_seed(0)
    layer, days = TimeFilter(3, [1, 7, 30, 365]), torch.tensor(gaps, dtype=torch.float64).cumsum(0)
    batch = at_times(of_lengths(6), days.numpy() * DAY + 1.7e9)

    def fast(signal, weight, log_decay):
        return torch.func.functional_call(layer, {"weight": weight, "log_decay": log_decay}, (signal, batch))

    def direct(signal, weight, log_decay):
        out, gap = signal, (days[:, None] - days).clamp(min=0)
        for k, period in enumerate(layer.periods):
            decay = torch.exp(-gap / log_decay[k].exp()).tril()
            sums = (decay * torch.exp(2j * math.pi * gap / period)) @ signal.cdouble()
            out = out + (torch.complex(*weight[:, k]) * sums).real / decay.sum(1, keepdim=True)
        return out

    assert_same_values_and_gradients(fast, direct, [torch.randn(6, 3), torch.randn(2, 4, 3), layer.log_decay])


@pytest.mark.slow
def test_the_time_mode_needs_times_to_train_and_to_serve(cycle):
    options = SMALL | {"filter_mode": "time", "use_text": False, "epochs": 1}
    write_file("toy", HEADER.replace("timestamp", "position") + "\nu\ta\t1\nu\tb\t2")
    with pytest.raises(BadSetting, match="needs timestamps"):
        recbole_ext.train("M2Rec", "toy", "run", options)
    recbole_ext.train("M2Rec", cycle, "run", options)
    items = recx_json("data", "show", cycle, "--user", "u0")["sequence"]
    history = ["recommend", "run", "--history", " ".join(items)]
    assert "--times" in refused("bad_argument", *history)
    assert "one for each item" in refused("bad_argument", *history, "--times", "1 2")
    timed = recx_json(*history, "--times", " ".join(map(str, range(len(items)))))
    assert [row["score"] for row in timed] == [row["score"] for row in recx_json("recommend", "run", "--user", "u0")]


def test_the_spectrum_shows_a_planted_week_and_none_once_times_are_random():
    write_log(Path("dataset_atomic/weekly"), weekly_habits(300))

    def cycles(*options):
        rows = recx_json("data", "show", "weekly", "--spectrum", *options)["spectrum"]
        by_clock = [row["period_days"] for row in rows["by_clock"] if row["items"]["cycle"]]
        return [row["period_events"] for row in rows["by_position"] if row["items"]["cycle"]], by_clock

    by_position, by_clock = cycles()
    assert by_position == [2] and 7 in by_clock and max(by_clock) == 7  # Every second event opens a visit.
    assert cycles("--set", "randomise_times=true") == ([2], [])
    assert "a cycle" in recx("data", "show", "weekly", "--spectrum").stdout
