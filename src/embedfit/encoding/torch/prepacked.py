"""A fast path for one short text on a CPU, where packing the weight matrices takes as long as multiplying by them."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from embedfit.encoding.torch import matmul
from embedfit.encoding.torch.fast_paths import verify_fast_path
from embedfit.encoding.torch.model import EmbeddingModel, Forward
from embedfit.text.spans import PackedBatch

_MAX_TOKENS = 160
_MAX_PARAMETERS = 200_000_000  # The prepacked weights are a second copy in RAM.
_PANEL_WIDTH = 64
_TYPICAL_TOKENS = 32


class PrepackedRunner:
    """Runs short batches on a copy of the model whose weights are prepacked. The first short batch creates the copy."""

    def __init__(self, model: EmbeddingModel) -> None:
        self.model = model
        self.forward: Forward | None = None

    def __call__(self, batch: PackedBatch) -> Tensor:
        model = self.model
        if len(batch.ids) > _MAX_TOKENS:
            return model.compute_states(batch)
        if self.forward is None:  # This race is harmless: each thread builds a complete copy, and the last one is kept.
            fast_path = verify_fast_path(model, self._build_forward, batch) if self._can_prepack() else None
            self.forward = fast_path or model.compute_states
        return self.forward(batch)

    def _can_prepack(self) -> bool:
        return (
            self.model.device.type == "cpu"
            and self.model.compute_dtype == torch.float32
            and torch.backends.mkl.is_available()
            and self.model.non_embedding_parameter_count <= _MAX_PARAMETERS
        )

    def _build_forward(self) -> Forward:
        # With this memo, `deepcopy` shares the parameters' storage with the original.
        memo = {id(parameter): nn.Parameter(parameter.detach(), False) for parameter in self.model.parameters()}
        model_copy = copy.deepcopy(self.model, memo)
        if getattr(model_copy.transformer, "pooler", None) is not None:
            model_copy.transformer.pooler = None
        for module in model_copy.transformer.modules():
            if type(module) in (nn.Linear, matmul.OneDnnLinear):
                module.forward = _build_prepacked_linear(module)
        return torch.inference_mode()(model_copy.compute_states)


def _build_prepacked_linear(layer: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Use oneDNN's blocked layout or, for MKL, split the weight matrix into panels that fit in the cache."""
    if isinstance(layer, matmul.OneDnnLinear):
        blocked_weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_TOKENS)
        return partial(matmul.compute_linear, weight=blocked_weight, bias=layer.bias)
    panels = layer.weight.unflatten(0, (-1, math.gcd(layer.out_features, _PANEL_WIDTH))).mT.contiguous()
    return partial(_compute_panel_linear, panels, len(panels), layer.bias)


def _compute_panel_linear(panels: Tensor, panel_count: int, bias: Tensor | None, states: Tensor) -> Tensor:
    rows = states.flatten(0, -2).expand(panel_count, -1, -1)
    output = torch.bmm(rows, panels).transpose(0, 1).reshape(*states.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
