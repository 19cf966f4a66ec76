"""Helpers that build small datasets and batches, and run single training steps."""

import tiny

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader
from embedfit.data_audit.cleaning import run_audit
from embedfit.training.objectives import create_objective
from embedfit.training.step import GradCacheStep
from embedfit.utils.process import ProcessGroup

PAIRS = [(tiny.text(4 + n, n), tiny.text(10 + 8 * n, 50 + n)) for n in range(8)]


def build_dataset(rows, corpus=None, **data_options):
    arguments = DataArguments(**data_options)
    return run_audit(DataReader(arguments).read(rows, corpus=corpus), arguments).splits["train"]


def create_contrastive_objective(encoder, dataset, batch_size=64):
    settings = tiny.example_settings(negatives=2)
    return create_objective(dataset, encoder, None, settings, batch_size, temperature=0.05, seed=0)


def build_first_batch(encoder, dataset):
    return create_contrastive_objective(encoder, dataset).get_batch(0)


def compute_loss_and_gradients(encoder, batch, **settings):
    loss = GradCacheStep(encoder.backend, tiny.loop_settings(**settings), ProcessGroup()).accumulate(batch, 1)
    parameters = encoder.backend.model.transformer.named_parameters()
    return loss, {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}
