import torch
from torch.nn import functional as F

from recbole_ext.next_item.batches import Batch
from recbole_ext.next_item.models.mamba import Mamba
from recbole_ext.next_item.training.optimizers import build_optimizer
from tests.support import assert_same_values_and_gradients, settings_for, small_model


def test_parameters_have_mamba_ssms_names_and_shapes():
    block = Mamba({"hidden_size": 64, "d_state": 32, "d_conv": 4, "expand": 2})
    assert {name: tuple(value.shape) for name, value in block.state_dict().items()} == {
        "in_proj.weight": (256, 64),
        "conv1d.weight": (128, 1, 4),
        "conv1d.bias": (128,),
        "x_proj.weight": (68, 128),
        "dt_proj.weight": (128, 4),
        "dt_proj.bias": (128,),
        "A_log": (128, 32),
        "D": (128,),
        "out_proj.weight": (64, 128),
    }
    assert sum(p.numel() for p in block.parameters()) == 38_784


def by_the_equations(block, x):
    signal, gate = block.in_proj(x).chunk(2, -1)
    u = F.silu(block.conv1d(signal.T)[:, : len(x)].T)
    rank, b, c = block.x_proj(u).split([1, 3, 3], -1)
    delta, state, outputs = F.softplus(block.dt_proj(rank)), 0, []
    for t in range(len(x)):
        state = torch.exp(-delta[t, :, None] * block.A_log.exp()) * state + torch.outer(delta[t] * u[t], b[t])
        outputs.append(state @ c[t] + block.D * u[t])
    return block.out_proj(torch.stack(outputs) * F.silu(gate))


def test_the_packed_block_equals_the_equations_on_each_sequence():
    torch.manual_seed(0)
    block = Mamba({"hidden_size": 8, "d_state": 3, "d_conv": 4, "expand": 2})
    batch = Batch.of_histories([[1] * 6, [1], [1] * 3])
    assert_same_values_and_gradients(
        lambda x: block(x, batch),
        lambda x: torch.cat([by_the_equations(block.double(), part) for part in x.split([6, 1, 3])]),
        [torch.randn(10, 8) * 3],
        tolerance=1e-5,
    )


def test_both_initialisations_of_the_step_size():
    released, package = (small_model("Mamba4Rec", mamba_init=way).layers[0].mamba for way in ("recbole", "package"))
    assert not released.dt_proj.bias.any()
    step = F.softplus(package.dt_proj.bias)
    assert 0.00099 < step.min() < step.max() < 0.101


def test_the_state_matrix_and_skip_have_no_weight_decay():
    model = small_model("Mamba4Rec")
    exempt = build_optimizer(model, settings_for(weight_decay=0.1)).param_groups[1]
    assert exempt["weight_decay"] == 0
    assert set(exempt["params"]) == {model.layers[0].mamba.A_log, model.layers[0].mamba.D}
