"""What every registered model, and every switch of one, must do."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import recbole_ext
from recbole_ext import registry
from recbole_ext.data.dataset import DOMAINS, SECONDS, Split
from recbole_ext.next_item.batches import make_batch, one_pass_windows, prefixes
from tests.support import CPU, SMALL, cycles, in_memory, small_model, write_file, write_sequences

SWITCHES = [
    ("STARRec", {"n_layers": 2}),
    ("STARRec", {"n_layers": 2, "causal_attention": False}),
    ("STARRec", {"use_mamba": False, "position_embedding": True}),
    ("STARRec", {"use_attention": False, "mamba_init": "package"}),
    ("STARRec", {"similarity": "code", "similarity_scale": True}),
    ("STARRec", {"similarity": "none", "output_gate": False}),
    ("STARRec", {"similarity_threshold": -1, "feed_forward": "dense"}),
    ("STARRec", {"feed_forward": "none"}),
    ("Mamba4Rec", {"num_layers": 2}),
    ("SASRec", {"loss_type": "BPR"}),
    ("SASRec", {"seen_offset": True, "cosine_temperature": 0.1}),
    ("HSTU", {"time_bias": False, "n_heads": 2, "head_size": 5}),
    ("Mamba4Rec", {"softmax_samples": 5, "use_text": True}),
    ("AutoCDSR", {"backbone": "BERT4Rec", "softmax_samples": 10}),
    ("AutoCDSR", {"penalty": "entropy", "penalty_weight": "mgda"}),
    ("AutoCDSR", {"penalty": "random_pairs", "penalty_weight": 0.5}),
    ("AutoCDSRPlus", {"backbone": "BERT4Rec"}),
    ("AutoCDSRPlus", {"bottleneck": "per_sequence"}),
    ("AutoCDSRPlus", {"bottleneck_mean": False, "shared_layers": 1}),
    *((name, {"use_text": True}) for name in ("STARRec", "SASRec", "Mamba4Rec")),
    ("M2Rec", {"filter_mode": "circular", "text_in_items": False, "text_fusion": "output", "text_gate": "scalar"}),
    ("M2Rec", {"filter_mode": "channel", "text_fusion": "input", "num_layers": 2}),
    ("M2Rec", {"filter_mode": "time", "text_fusion": "output", "text_gate": "position"}),
    ("M2Rec", {"filter_mode": "none", "text_fusion": "output", "text_gate": "fixed"}),
]
VARIANTS = [(entry.name, {}) for entry in registry.MODELS] + SWITCHES
every_variant = pytest.mark.parametrize(("name", "switches"), VARIANTS, ids=str)
DATA = in_memory(cycles(users=12), domains=True)


def training_batch(model, data=DATA, length=12):
    one_pass = model.causal or model.masks_items
    windows = one_pass_windows(data, length) if one_pass else prefixes(data, data.targets(Split.TRAIN), length)
    return make_batch(data, windows, CPU, one_pass=one_pass)


def gradients(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.autograd.grad(loss, weights) if weights else ()


@pytest.mark.slow
@every_variant
def test_it_learns_a_planted_pattern_and_reloads_to_the_same_scores(name, switches, cycle):
    quick = {
        "epochs": 25,
        "stopping_step": 8,
        "learning_rate": 0.01,
        "dropout_prob": 0.1,
        "attn_dropout_prob": 0.1,
    }
    if name == "Pop":  # All it can learn is a favourite.
        write_sequences(cycle, [[*sequence[:3], 99, 99, 99] for sequence in cycles()])
    if "BERT4Rec" in (name, switches.get("backbone")):  # It masks few items, and must learn where its neighbour is.
        write_sequences(cycle, cycles(users=600))
        quick |= {"epochs": 30, "eval_step": 10, "train_batch_size": 512, "initializer_range": 0.15, "n_layers": 1}
        quick |= {"dropout_prob": 0, "attn_dropout_prob": 0, "ft_ratio": 0.5, "hidden_size": 32}
    if name.startswith("AutoCDSR"):
        write_file(cycle, "item_id:token\tdomain:token\n" + "".join(f"i{i}\t{i > 10}\n" for i in range(1, 21)), "item")
    np.savez("text.npz", ids=DATA.item_tokens[1:], vectors=DATA.text[1:])
    result = recbole_ext.train(
        name, cycle, "run", SMALL | quick | {"topk": [1, 10], "text_vectors": "text.npz"} | switches
    )
    assert result["test"]["recall@1"] > 0.8  # Chance is 0.05.
    assert recbole_ext.load("run").evaluate()["test"] == result["test"]


@every_variant
def test_scores_ignore_batch_mates_and_padding(name, switches):
    scorer = small_model(name, DATA, **switches).scorer()
    windows = prefixes(DATA, DATA.targets(Split.TRAIN)[::3], 12)
    with torch.no_grad():
        alone = [scorer(make_batch(DATA, windows[row : row + 1], CPU)) for row in range(len(windows))]
        torch.testing.assert_close(scorer(make_batch(DATA, windows, CPU)), torch.cat(alone), atol=1e-4, rtol=1e-4)


@every_variant
def test_a_causal_model_reads_no_later_event_and_a_masking_one_does(name, switches):
    model = small_model(name, DATA, **switches)
    encode = model.states if model.masks_items else model.encode
    batch = make_batch(DATA, prefixes(DATA, DATA.targets(Split.TEST)[:1], 12), CPU)
    batch = replace(batch, at=torch.arange(4))
    changed = replace(batch, items=torch.cat([batch.items[:4], batch.items[4:] % 20 + 1]))
    seconds = np.concatenate([batch.seconds[:4], batch.seconds[4:] + 1e5])
    changed = replace(changed, columns={SECONDS: seconds, DOMAINS: changed.items % 2})
    with torch.no_grad():
        assert torch.allclose(encode(batch), encode(changed), atol=1e-5) or not model.causal
        assert not torch.allclose(encode(batch), encode(changed), atol=1e-5) or not model.masks_items


@every_variant
def test_one_pass_gives_the_mean_of_the_prefix_losses(name, switches):
    model = small_model(
        name,
        DATA,
        **switches
        | {
            "diversity_weight": 0,
            "penalty_weight": 0,
            "softmax_samples": "full",
            "loss_type": "CE",
            "uniform_negatives": None,
            "MAX_ITEM_LIST_LENGTH": 15,
        },
    )
    if not model.causal:
        return pytest.skip("trains on prefixes only")
    if name == "eSASRec":
        return pytest.skip("its positions count from the end of the window")
    one_pass = model.batch_loss(training_batch(model, length=15)).total
    by_prefix = model.batch_loss(make_batch(DATA, prefixes(DATA, DATA.targets(Split.TRAIN), 15), CPU)).total
    torch.testing.assert_close(one_pass, by_prefix)
    for a, b in zip(gradients(model, one_pass), gradients(model, by_prefix), strict=True):
        torch.testing.assert_close(a, b, atol=1e-4, rtol=1e-3)


@every_variant
def test_construction_repeats_and_every_parameter_gets_a_gradient(name, switches):
    model, twin = (small_model(name, DATA, **switches) for _ in range(2))
    model.batch_loss(training_batch(model)).total.backward()
    for (key, weight), same in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert torch.equal(weight, same) and weight.isfinite().all(), key
        # A bias on the keys shifts a query's logits alike, so its gradient is rounding error at most.
        if weight.requires_grad:
            assert weight.grad is not None and (weight.grad.any() or key.endswith("key.bias")), key
    table = model.item_embedding.weight
    assert model.padding_is_class or not (table[0].any() or (table.grad is not None and table.grad[0].any()))


@every_variant
def test_recboles_interface_gives_the_same_scores_at_any_padding(name, switches):
    model = small_model(name, DATA, **switches)
    batch = make_batch(DATA, prefixes(DATA, DATA.targets(Split.TEST), 8), CPU)
    expected = model.scorer()(batch)
    for length in (8, 12):
        interaction = {
            "item_id_list": batch.layout.pad(batch.items, length),
            "item_length": torch.as_tensor(batch.layout.lengths),
            "item_id": batch.targets,
            "domain_list": batch.layout.pad(batch.domains + 1, length),
            "timestamp_list": batch.layout.pad(torch.from_numpy(batch.seconds), length),
        }
        torch.testing.assert_close(model.full_sort_predict(interaction), expected, atol=1e-4, rtol=1e-4)
        own = expected[np.arange(len(expected)), batch.targets]
        torch.testing.assert_close(model.predict(interaction), own, atol=1e-4, rtol=1e-4)
