import pytest
import torch

from recbole_ext.ops import short_sequences
from tests.support import assert_same_values_and_gradients, threads


def agree(name, shapes, *more):
    def seeded(form):
        def run(*inputs):
            torch.manual_seed(1)
            return getattr(short_sequences, form)(*(x.float() for x in inputs), *more).to(inputs[0])  # For one mask.

        return run

    torch.manual_seed(0)
    inputs = [2 * torch.randn(shape) for shape in shapes]
    out = seeded(name)(*(x.clone().requires_grad_() for x in inputs))
    assert type(out.grad_fn).__name__.startswith("_")  # It is the kernel's.
    for count in (1, 2):
        with threads(count):
            assert_same_values_and_gradients(seeded(name), seeded(f"reference_{name}"), inputs)


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("shape", [(5, 8, 3, 2, 16), (1, 16, 3, 3, 32), (3, 1, 3, 1, 48)])
def test_attention_agrees_with_its_reference(shape, p):
    agree("attention", [shape], p)


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_swish_agrees_with_its_reference(p):
    agree("swish", [(3, 5, 32)], p)
    extremes = torch.tensor([-1e4, -90, 90, 1e4] * 4, requires_grad=True)
    torch.testing.assert_close(short_sequences.swish(extremes, 0), extremes.relu())


@pytest.mark.parametrize(("tokens", "length"), [(8, 3), (8, 31), (1, 7), (20, 7)])
def test_convolution_agrees_with_its_reference(tokens, length):
    agree("convolution", [(3, tokens, 32), (4, length)])
