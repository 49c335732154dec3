import pytest
import torch

from recbole_ext.next_item.batches import Batch
from recbole_ext.ops.softmax import inclusion_probabilities, sample_classes
from tests.support import in_memory, small_model


def test_the_corrected_sum_is_unbiased_and_targets_appear_once():
    torch.manual_seed(0)
    counts, targets = torch.arange(200) ** 2, torch.tensor([3, 150, 3])
    logits, chances, sums = torch.linspace(0, 3, 200), inclusion_probabilities(counts, 60), []
    assert chances.sum() == pytest.approx(60, abs=0.01)
    for _ in range(2000):
        classes, places, bias = sample_classes(chances, targets)
        assert torch.equal(classes[places], targets) and not bias[places].any() and (classes.diff() > 0).all()
        sums.append((logits[classes] + bias).exp().sum())
    assert torch.stack(sums).mean().item() == pytest.approx(logits.exp().sum().item(), rel=0.015)


@pytest.mark.parametrize("name", ["STARRec", "GRU4Rec"])
def test_sampling_everything_is_the_full_softmax(name):
    layout = Batch.of_histories([[1, 2, 3], [4]]).layout
    batch = Batch(layout, torch.tensor([1, 2, 3, 4]), layout.last, torch.tensor([20, 1]))
    full, sampled = (small_model(name, softmax_samples=samples, use_text=True) for samples in ("full", 10_000))
    for model in (full, sampled):
        model.batch_loss(batch).total.backward()
    for a, b in zip(full.parameters(), sampled.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad)


def test_only_a_large_catalogue_is_sampled_by_default():
    assert small_model("SASRec").softmax_samples is None
    assert small_model("SASRec", in_memory([[1, 2, 3]], n_items=150_000)).softmax_samples == 4096
