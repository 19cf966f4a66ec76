"""Faster linear layers for CPUs, in three precisions.

- float32 through oneDNN. On AMD CPUs, torch's BLAS does not use AVX-512, and oneDNN is twice as fast.
- bfloat16 for training, on CPUs with bfloat16 instructions. Only the linear layers use it. Autocast would also run
  attention in bfloat16, whose backward pass builds a kernel for each sequence length.
- int8 for inference. Each output channel and each token has a scale, so an embedding does not depend on its batch.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from embedfit.encoding.torch.model import EmbeddingModel
from embedfit.text.spans import PackedBatch
from embedfit.utils.console import logger
from embedfit.utils.errors import InputError, ResourceError, summarize_error

_BFLOAT16_ROW_MULTIPLE = 64  # The row count is padded to a multiple, because oneDNN builds a kernel for each shape.
_MIN_INT8_COSINE = 0.95
_INT8_ZERO_POINT = 128  # Activations are unsigned.


class OneDnnLinear(nn.Linear):
    """A linear layer that multiplies in oneDNN. During export and compilation, it behaves as `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(input)
        if torch.is_grad_enabled():
            return _compute_linear_with_gradient(input, self.weight, self.bias)
        return compute_linear(input, self.weight, self.bias)


class _OneDnnMatmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(states if weight.requires_grad else None, weight)
        return compute_linear(states, weight, bias).detach()  # Autograd would forbid in-place changes to a view.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = context.saved_tensors
        needs_gradient = context.needs_input_grad
        gradient = gradients[0].contiguous()
        gradient_rows = gradient.flatten(0, -2)
        return (
            compute_linear(gradient, weight.T) if needs_gradient[0] else None,
            _compute_transposed_matmul(gradient_rows, states.flatten(0, -2)) if needs_gradient[1] else None,
            gradient_rows.sum(0) if needs_gradient[2] else None,
        )


_compute_linear_with_gradient: Callable[[Tensor, Tensor, Tensor | None], Tensor] = _OneDnnMatmul.apply


def compute_linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear` in oneDNN, without autograd."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(states, weight, bias, "none", [], ""))


def _compute_transposed_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left.T @ right`. oneDNN copies its first operand to transpose it, so the narrower one goes first."""
    return compute_linear(left.T, right.T) if left.shape[1] <= right.shape[1] else compute_linear(right.T, left.T).T


def enable_onednn(model: nn.Module) -> None:
    """Switch the linear layers of a float32 model to oneDNN, if that is faster on this CPU."""
    for module in model.modules():
        if type(module) is nn.Linear and is_onednn_faster():
            module.__class__ = OneDnnLinear


@cache
def is_onednn_faster() -> bool:
    """Decide from the CPU model and not from a benchmark, so that results on one machine are reproducible."""
    try:
        has_avx512_and_mkl = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkl.is_available()
        return has_avx512_and_mkl and "AMD" in torch.cpu.get_capabilities()["cpu_name"] and _is_onednn_correct()
    except (AttributeError, RuntimeError, TypeError) as error:  # The operator is private, so torch may change it.
        logger.debug("oneDNN is not available: %s", summarize_error(error))
        return False


@torch.inference_mode(False)
@torch.enable_grad()
def _is_onednn_correct() -> bool:
    """Compare oneDNN's output and gradients with those of `torch.nn.functional.linear`."""
    states = torch.arange(30.0).sin().view(5, 6).requires_grad_()
    weight = torch.arange(48.0).sin().view(8, 6).requires_grad_()
    bias = torch.arange(8.0, requires_grad=True)

    def compute_output_and_gradients(function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> list[Tensor]:
        output = function(states, weight, bias)
        return [output, *torch.autograd.grad(output.square().sum(), [states, weight, bias])]

    actual = compute_output_and_gradients(_compute_linear_with_gradient)
    expected = compute_output_and_gradients(nn.functional.linear)
    return all(map(partial(torch.allclose, atol=1e-4), actual, expected))


def has_native_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions. Without them, bfloat16 is many times slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def build_bfloat16_forward(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Build a `forward` that multiplies by a bfloat16 copy of the layer's current weights."""
    return partial(_Bfloat16Matmul.apply, layer.weight, layer.bias, layer.weight.detach().bfloat16())


class _Bfloat16Matmul(torch.autograd.Function):
    """A linear layer whose inputs, outputs and gradients are float32, and whose multiplications are bfloat16."""

    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, bfloat16_weight: Tensor, states: Tensor) -> Tensor:
        state_rows = _pad_to_bfloat16_rows(states)
        context.save_for_backward(state_rows if weight.requires_grad else None, bfloat16_weight)
        output = _restore_shape(state_rows @ bfloat16_weight.T, states)
        if bias is not None:
            output.add_(bias)
        return output.detach()  # Autograd would forbid in-place changes to a view.

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        state_rows, bfloat16_weight = context.saved_tensors
        needs_gradient = context.needs_input_grad
        [gradient] = gradients
        gradient_rows = _pad_to_bfloat16_rows(gradient)
        return (
            (gradient_rows.T @ state_rows).float() if needs_gradient[0] else None,
            gradient.flatten(0, -2).sum(0) if needs_gradient[1] else None,
            None,
            _restore_shape(gradient_rows @ bfloat16_weight, gradient) if needs_gradient[3] else None,
        )


def _pad_to_bfloat16_rows(tensor: Tensor) -> Tensor:
    """Flatten `tensor` to a bfloat16 matrix, and append zero rows up to a multiple of `_BFLOAT16_ROW_MULTIPLE`."""
    rows = tensor.flatten(0, -2)
    row_count = len(rows)
    padded = rows.new_empty((row_count + -row_count % _BFLOAT16_ROW_MULTIPLE, rows.shape[1]), dtype=torch.bfloat16)
    padded[:row_count] = rows
    padded[row_count:] = 0
    return padded


def _restore_shape(padded_rows: Tensor, original: Tensor) -> Tensor:
    """Remove the padding rows, convert to float32, and restore the leading dimensions of `original`."""
    return padded_rows[: original.shape[:-1].numel()].float().view(*original.shape[:-1], -1)


@torch.no_grad()
def check_int8(model: EmbeddingModel, batch: PackedBatch, model_name: str) -> None:
    """Raise an error if int8 cannot run here, or if its embeddings of `batch` are far from those of float32."""
    if model.device.type != "cpu":
        raise InputError("--precision int8 runs only on a CPU. Omit it, or pass --device cpu.")
    expected = model(batch)
    try:
        with model.patch_linear_layers(build_int8_forward):
            cosine = float(nn.functional.cosine_similarity(model(batch), expected).min())
    except (AttributeError, RuntimeError) as error:  # The operators are private, so torch may change them.
        raise ResourceError(
            f"This build of torch cannot run int8 ({summarize_error(error)}). Omit --precision."
        ) from None
    if not cosine >= _MIN_INT8_COSINE:  # The negation also rejects NaN.
        raise InputError(
            f"{model_name} is too inaccurate in int8: an embedding has a cosine similarity of {cosine:.3f} to the "
            f"original, and the minimum is {_MIN_INT8_COSINE}. Omit --precision."
        )


def build_int8_forward(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Build a `forward` that multiplies by an int8 copy of the layer's current weights."""
    capabilities = torch.cpu.get_capabilities()
    has_vnni = capabilities.get("avx512_vnni") or capabilities.get("avx_vnni")
    max_level = 127 if has_vnni else 63  # CPUs without VNNI overflow on full-range weights.
    weight = layer.weight.detach()
    scales = weight.abs().amax(1).clamp_min(1e-12) / max_level
    packed_weight = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round().to(torch.int8), None)
    zero_points = torch.zeros(len(scales), dtype=torch.long)
    bias = torch.zeros_like(scales) if layer.bias is None else layer.bias.detach()
    return partial(_compute_int8_linear, packed_weight, scales, zero_points, bias)


def _compute_int8_linear(weight: Any, scales: Tensor, zero_points: Tensor, bias: Tensor, states: Tensor) -> Tensor:
    token_scales = states.abs().amax(-1, keepdim=True).clamp_min_(1e-12) / 127
    quantized = torch.addcdiv(torch.tensor(_INT8_ZERO_POINT + 0.5), states, token_scales).to(torch.uint8)
    output = torch.ops.onednn.qlinear_pointwise(
        quantized, 1.0, _INT8_ZERO_POINT, weight, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return torch.addcmul(bias, output, token_scales, out=output)
