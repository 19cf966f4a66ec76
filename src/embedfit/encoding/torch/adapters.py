"""Fine-tuning methods: full, query-encoder, LoRA, and an affine map on the word embeddings.

Each method selects the trainable parameters. After `merge_adapter`, the model has its original architecture.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from embedfit.config.arguments import TrainerConfig
from embedfit.encoding.torch.model import EmbeddingModel
from embedfit.models.files import AFFINE_FILE
from embedfit.utils.errors import InputError

_PEFT_WEIGHTS_FILE = "adapter_model.safetensors"


class FullFineTuning:
    """Trains all parameters, so there is no adapter to save or merge. The other methods derive from this class."""

    def __init__(self, model: EmbeddingModel) -> None:
        self.model = model.float()

    def save(self, directory: Path, base_model_name: str) -> None:
        """Write the adapter's files to `directory`."""

    def merge_adapter(self) -> None:
        """Restore the model's original architecture, with weights that give the same embeddings."""


class QueryEncoderFineTuning(FullFineTuning):
    """Trains all but the embedding tables, in which a few queries would make words drift from the document encoder."""

    def __init__(self, model: EmbeddingModel) -> None:
        super().__init__(model)
        tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding))
        self.frozen_weights = [weight.requires_grad_(False) for weight in tables if weight.requires_grad]

    def merge_adapter(self) -> None:
        while self.frozen_weights:
            self.frozen_weights.pop().requires_grad_()


class AffineAdapter(FullFineTuning):
    """Trains an affine map on the word embeddings, initialized to the identity."""

    def __init__(self, model: EmbeddingModel) -> None:
        self.model = model.requires_grad_(False)
        table = model.transformer.get_input_embeddings()
        self.affine = nn.Linear(table.embedding_dim, table.embedding_dim, device=model.device)
        nn.init.eye_(self.affine.weight)
        nn.init.zeros_(self.affine.bias)
        model.add_module("affine", self.affine)
        self.hook = table.register_forward_hook(self._apply_affine)

    def _apply_affine(self, _module: nn.Module, _inputs: Any, word_embeddings: Tensor) -> Tensor:
        with torch.autocast(word_embeddings.device.type, enabled=False):
            output: Tensor = linear(word_embeddings.float(), self.affine.weight.float(), self.affine.bias.float())
        return output.to(word_embeddings.dtype)

    def save(self, directory: Path, base_model_name: str) -> None:
        save_file(self.affine.state_dict(), directory / AFFINE_FILE)

    def merge_adapter(self) -> None:
        self.hook.remove()
        del self.model.affine
        _merge_affine(self.model.transformer, self.affine.weight, self.affine.bias)


class LoraAdapter(FullFineTuning):
    """Trains low-rank updates to the attention and feed-forward projections, with PEFT."""

    def __init__(self, model: EmbeddingModel, rank: int, dropout: float) -> None:
        import peft

        self.model = model.requires_grad_(False)
        projections = {
            name: module
            for name, module in model.transformer.named_modules()
            if isinstance(module, nn.Linear | Conv1D) and not name.startswith("pooler")
        }
        config = peft.LoraConfig(
            r=rank,
            lora_alpha=2 * rank,
            lora_dropout=dropout,
            target_modules=list(projections),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in projections.values()),
        )
        self.peft_model: Any = peft.get_peft_model(model.transformer, config)  # Modifies the transformer in place.

    def save(self, directory: Path, base_model_name: str) -> None:
        import peft

        config = self.peft_model.peft_config["default"]
        config.base_model_name_or_path = base_model_name
        config.target_modules = sorted(config.target_modules)
        config.save_pretrained(directory)
        state_dict = peft.get_peft_model_state_dict(self.peft_model, save_embedding_layers=False)
        save_file(state_dict, directory / _PEFT_WEIGHTS_FILE)

    def merge_adapter(self) -> None:
        self.peft_model.merge_and_unload()


def make_trainable(model: EmbeddingModel, config: TrainerConfig) -> FullFineTuning:
    """Make the parameters of `config.method` trainable, and freeze the others."""
    with torch.random.fork_rng([]):
        torch.manual_seed(config.seed)
        if config.method == "lora":
            return LoraAdapter(model, config.lora_rank, config.lora_dropout)
        method_classes = {"full": FullFineTuning, "affine": AffineAdapter, "query": QueryEncoderFineTuning}
        return method_classes[config.method](model)


def merge_saved_adapter(transformer: Any, directory: Path) -> None:
    """Merge the affine or PEFT adapter in `directory` into `transformer`."""
    if (directory / AFFINE_FILE).exists():
        state_dict = load_file(directory / AFFINE_FILE)
        if len(state_dict["bias"]) != transformer.get_input_embeddings().embedding_dim:
            raise InputError(f"The adapter {directory} was trained on another model.")
        _merge_affine(transformer, state_dict["weight"], state_dict["bias"])
    elif (directory / _PEFT_WEIGHTS_FILE).exists():
        _merge_peft_adapter(transformer, directory)
    else:
        raise InputError(f"The adapter {directory} has no {_PEFT_WEIGHTS_FILE}, and embedfit never loads pickles.")


def _merge_peft_adapter(transformer: Any, directory: Path) -> None:
    import peft

    config: Any = peft.PeftConfig.from_pretrained(str(directory))
    config.task_type = None
    config.base_model_name_or_path = None
    # If the adapter was trained on a model with a task head, its keys have one more component.
    task_head_prefix = f"base_model.model.{transformer.base_model_prefix}."
    state_dict = {
        key.replace(task_head_prefix, "base_model.model."): tensor
        for key, tensor in load_file(directory / _PEFT_WEIGHTS_FILE).items()
    }
    trainable_names = {name for name, parameter in transformer.named_parameters() if parameter.requires_grad}
    try:
        peft_model: Any = peft.get_peft_model(transformer, config)
        expected_keys = peft.get_peft_model_state_dict(peft_model, save_embedding_layers=False).keys()
        missing_keys = expected_keys - state_dict.keys()
        load_result: Any = peft.set_peft_model_state_dict(peft_model, state_dict)
        mismatches = [*missing_keys, *load_result.unexpected_keys]
    except (ValueError, RuntimeError) as error:
        mismatches = [str(error)[:200]]
    if mismatches:
        raise InputError(f"The adapter {directory} does not fit its base model: {mismatches[0]}")
    peft_model.merge_and_unload()
    for name, parameter in transformer.named_parameters():
        parameter.requires_grad_(name in trainable_names)


@torch.no_grad()
def _merge_affine(transformer: Any, matrix: Tensor, bias: Tensor) -> None:
    table = transformer.get_input_embeddings()
    scale = float(getattr(table, "embed_scale", 1.0))  # Gemma's embedding layer scales its output.
    table.weight.copy_(table.weight.float() @ matrix.T.to(table.weight.device) + bias.to(table.weight.device) / scale)
