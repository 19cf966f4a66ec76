"""`OneDnnLinear` matches `nn.Linear`, and is used only where it is faster and correct."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from embedfit import Encoder
from embedfit.encoding.torch import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only for x86")
SIZES = st.integers(1, 70)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), SIZES, SIZES, st.booleans(), st.booleans())
def test_output_and_gradients_match_nn_linear(batch_shape, in_features, out_features, bias, frozen):
    torch.manual_seed(0)
    reference_layer = torch.nn.Linear(in_features, out_features, bias).requires_grad_(not frozen)
    onednn_layer = copy.deepcopy(reference_layer)
    states = torch.randn(in_features, *batch_shape).movedim(0, -1).requires_grad_()
    onednn_layer.__class__ = matmul.OneDnnLinear

    def compute_output_and_gradients(layer):
        output = layer(states).mul_(2)  # Some models modify a projection's output in place.
        inputs = [states, *(weight for weight in layer.parameters() if weight.requires_grad)]
        return output, torch.autograd.grad(output.transpose(0, -1).sin().mean(), inputs)

    assert_close(
        compute_output_and_gradients(onednn_layer), compute_output_and_gradients(reference_layer), atol=1e-5, rtol=1e-4
    )


def raise_missing_operator(*_):
    raise AttributeError("no such operator")


@pytest.mark.parametrize(
    ("cpu_name", "capability", "linear_function", "expected"),
    [
        ("AMD EPYC 9654", "AVX512", matmul.compute_linear, True),
        ("AMD EPYC 7763", "AVX2", matmul.compute_linear, False),
        ("Intel Xeon Gold 6338", "AVX512", matmul.compute_linear, False),
        ("AMD EPYC 9654", "AVX512", lambda states, weight, bias=None: states @ weight.T, False),
        ("AMD EPYC 9654", "AVX512", raise_missing_operator, False),
    ],
)
def test_onednn_is_selected_by_cpu_model_and_correctness(monkeypatch, cpu_name, capability, linear_function, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu_name}, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(matmul, "compute_linear", linear_function)
    with torch.inference_mode():
        assert matmul.is_onednn_faster.__wrapped__() == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_onednn_is_used_only_in_float32(bert, onednn, precision):
    layers = Encoder(bert, device="cpu", precision=precision).backend.model.modules()
    assert any(isinstance(layer, matmul.OneDnnLinear) for layer in layers) == (onednn and precision == "float32")


def test_tune_process_limits_the_kernel_cache():
    """oneDNN's log shows a second cache miss for the first of 40 shapes, so its kernel was evicted."""
    program = """
import torch
import embedfit
embedfit.tune_process()
for size in [*range(100, 140), 100]:
    torch.nn.functional.gelu(torch.ones(size, 3))
"""
    env = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    env["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stdout
    assert sum("cache_miss" in line and ",100x3," in line for line in log.splitlines()) == 2
