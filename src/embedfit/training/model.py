"""Load a model for training, and save it as a model or an adapter."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec

from embedfit.config.arguments import EncoderArguments, Role
from embedfit.encoding.encoder import Encoder
from embedfit.encoding.torch import backend
from embedfit.encoding.torch.adapters import FullFineTuning
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.devices import join_distributed_job, set_deterministic
from embedfit.models.files import ModelFiles, RoutingConfig, SavedSettings
from embedfit.utils.errors import InputError
from embedfit.utils.files import remove_path, to_relative_path, write_atomically, write_lines
from embedfit.utils.process import ProcessGroup


class TrainableModel:
    """A model on its training device. `encoder` uses the current weights, with the base model's prompts."""

    def __init__(
        self, model_files: ModelFiles, arguments: EncoderArguments, processes: ProcessGroup, language_head: bool
    ) -> None:
        device_arguments = EncoderArguments.from_object(arguments, device=processes.device or arguments.device)
        self.processes = processes
        self.backend = TorchBackend(model_files, device_arguments, training=True, language_head=language_head)
        self.encoder = Encoder.from_backend(self.backend, arguments)
        self.encoder.processes = processes
        self.routing_config: RoutingConfig | None = None
        self.supervised = model_files.saved.supervised

    def build_saved_settings(self) -> SavedSettings:
        settings = backend.build_saved_settings(self.backend, self.encoder.strategy, self.routing_config)
        return msgspec.structs.replace(settings, supervised=self.supervised)

    def save_adapter(
        self, directory: Path, adapter: FullFineTuning, prompts: dict[Role, str], parent_adapter: str | None = None
    ) -> None:
        """Save `adapter`, with a reference to the base model or to the sibling directory named `parent_adapter`."""
        if not self.processes.is_main:
            return
        settings = self.build_saved_settings()
        if parent_adapter:
            base = f"../{parent_adapter}"
            settings = msgspec.structs.replace(settings, base=base)
        else:
            model_files = self.backend.model_files
            base = model_files.get_reference(partial(to_relative_path, start=directory))
            digest = None if model_files.hub_name else model_files.digest
            settings = msgspec.structs.replace(
                settings, base=base, base_revision=model_files.revision, base_sha256=digest
            )
        remove_path(directory)  # an interrupted run may have saved it already
        with write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            adapter.save(temporary_directory, base)
            backend.save_modules(self.backend, temporary_directory, prompts, settings)

    def save(self, directory: Path, prompts: dict[Role, str], model_card: list[str]) -> None:
        """Save the current weights in the sentence-transformers layout, replacing `directory`."""
        if not self.processes.is_main:
            return
        remove_path(directory)
        with write_atomically(directory) as temporary_directory:
            backend.save_model(self.backend, temporary_directory, prompts, self.build_saved_settings())
            write_lines(temporary_directory / "README.md", model_card)


@contextmanager
def load_for_training(
    model_files: ModelFiles, arguments: EncoderArguments, *, language_head: bool = False
) -> Iterator[TrainableModel]:
    """Join the distributed process group, if there is one, and load the model."""
    if model_files.exported:
        raise InputError(
            f"{model_files.name} is an ONNX export, which cannot train. Pass the model that it was exported from."
        )
    with set_deterministic(arguments.deterministic):
        yield TrainableModel(model_files, arguments, join_distributed_job(arguments), language_head)
