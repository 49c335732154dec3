"""The scans for CUDA. Without a GPU, Triton's kernels are interpreted and compiled, and mamba-ssm has a stand-in."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from recbole_ext.ops import scan
from recbole_ext.ops.layout import Layout
from tests.support import ROOT, assert_same_values_and_gradients, assignments, recx, recx_json

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
INTERFACE = "mamba_ssm.ops.selective_scan_interface"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def assert_equals_the_reference(name, device, lengths, channels, states, step=1.0):
    torch.manual_seed(0)
    tokens = sum(lengths)
    inputs = [torch.randn(channels, tokens).T, torch.rand(tokens, channels) * step, -8 * torch.rand(channels, states)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "scan_name", lambda *_: name)
        assert_same_values_and_gradients(
            lambda *x: scan.selective_scan(*(part.to(device) for part in x), Layout(lengths, device)).cpu(),
            lambda *x: scan.reference_scan(*x, Layout(lengths)),
            [*inputs, *torch.randn(2, tokens, states)],
        )


@needs_triton
@pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a CUDA device or TRITON_INTERPRET=1")
@settings(max_examples=5 if INTERPRETED else 30)
@given(
    lengths=st.lists(st.integers(1, 10 if INTERPRETED else 200), min_size=1, max_size=3 if INTERPRETED else 50),
    shape=st.sampled_from([(1, 1), (7, 5), (32, 32), (40, 20)]),
    step=st.sampled_from([1e-3, 1.0, 200.0]),
    scratch=st.sampled_from([1, 2**24]),
)
@example(lengths=[9, 1, 4], shape=(130, 1), step=1.0, scratch=1)  # One worker takes every sequence in turn.
@example(lengths=[2, 7, 3], shape=(40, 20), step=0.1, scratch=2 * 12_288)  # Two workers share three.
@example(lengths=[3], shape=(3, 260), step=1.0, scratch=1)
def test_triton_equals_the_reference(lengths, shape, step, scratch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("recbole_ext.ops.cuda.scan._SCRATCH_ELEMENTS", scratch)
        assert_equals_the_reference("triton", "cpu" if INTERPRETED else "cuda", lengths, *shape, step)


@pytest.mark.slow
@needs_triton
@pytest.mark.skipif(INTERPRETED, reason="the interpreter is already on")
def test_triton_equals_the_reference_under_the_interpreter():
    """Triton reads the variable when it is first imported, so this takes a new process."""
    test = f"{__file__}::test_triton_equals_the_reference"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@needs_triton
@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("shape", [(128, 32), (771, 1)], ids=str)
def test_triton_kernels_compile(capability, shape, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    from recbole_ext.ops.cuda import scan as scan_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sizes = scan_triton.kernel_sizes(*shape)
    types = {"offsets": "*i64", "sequences": "i32", "chunk": "i32"} | dict.fromkeys(sizes, "constexpr")
    for kernel in (scan_triton.forward_kernel, scan_triton.backward_kernel):
        signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
        source = triton.compiler.ASTSource(kernel, signature, sizes, aligned)  # As a launch would specialise it.
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=scan_triton.OPTIONS)
        assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]


def stand_in(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, return_last_state=False):
    """The signature of mamba-ssm 2.3.2's `selective_scan_fn`, and the limits that its C++ checks."""
    assert D is z is delta_bias is None and not delta_softplus and not return_last_state
    (batch, channels, length), states = u.shape, A.shape[1]
    assert delta.shape == u.shape and len(A) == channels and B.shape == C.shape == (batch, states, length)
    assert states <= 256 and all(x.dtype == torch.float32 and x.is_contiguous() for x in (u, delta, A, B, C))
    elapsed = delta.double().cumsum(2)
    gaps = (elapsed[..., :, None] - elapsed[..., None, :]).tril().float()
    decays = (A[:, :, None, None] * gaps[:, :, None]).exp().tril()
    return torch.einsum("bents,bes,bns,bnt->bet", decays, delta * u, B, C)


@pytest.mark.parametrize("states", [1, 5, 260])
def test_the_call_to_mamba_ssm_equals_the_reference(states, monkeypatch):
    monkeypatch.setitem(sys.modules, INTERFACE, SimpleNamespace(selective_scan_fn=stand_in))
    assert_equals_the_reference("mamba-ssm", "cpu", [12, 1, 3, 10, 5], 3, states)


@needs_gpu
@pytest.mark.skipif(not find_spec("mamba_ssm"), reason="needs the extra `cuda`")
@pytest.mark.parametrize("states", [1, 32, 260])
def test_mamba_ssm_equals_the_reference(states):
    assert_equals_the_reference("mamba-ssm", "cuda", [200, 1, 3, 150, 50], 40, states)


@pytest.mark.parametrize(
    ("loads", "triton", "name"),
    [
        ({"selective_scan_cuda", INTERFACE}, False, "mamba-ssm"),
        ({INTERFACE}, True, "triton"),
        ({"selective_scan_cuda"}, True, "triton"),
        (set(), False, "reference"),
    ],
)
def test_mamba_ssm_is_used_only_if_its_extension_loads(loads, triton, name, monkeypatch):
    for module in ("selective_scan_cuda", INTERFACE):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace() if module in loads else None)
    monkeypatch.setattr(scan, "_triton_problem", lambda: None if triton else "Triton is not installed")
    monkeypatch.setattr(scan, "_mamba_ssm_problem", scan._mamba_ssm_problem.__wrapped__)
    choose, cuda = scan.scan_name, torch.device("cuda")
    assert [choose(torch.device(kind)) for kind in ("cuda", "cpu", "mps")] == [name, "fused-cpu", "reference"]
    assert choose(cuda, "reference") == "reference" and choose(cuda, "triton") == ("triton" if triton else name)
    assert (scan.scan_problem(cuda, "mamba-ssm") is None) == (name == "mamba-ssm")


@pytest.mark.parametrize("model", ["Mamba4Rec", "LinRec"])
def test_a_setting_chooses_the_scan(model, cycle, monkeypatch):
    train = "train", "--model", model, "--dataset", cycle, *assignments(epochs=1, hidden_size=16)
    refused = recx(*train, "--set", "scan_kernel=triton", status=2)
    assert "scan_kernel triton cannot be used: it needs --device cuda" in refused.stderr
    monkeypatch.delattr(scan, "_FusedScan")
    assert recx_json(*train, "--set", "scan_kernel=reference")["scan"] == "reference"
