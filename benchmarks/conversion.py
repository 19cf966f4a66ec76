"""The training steps of a conversion, against padded transformers with peft.

A CPU runs SmolLM2-135M at the default sizes. A GPU runs a 7B Llama with random weights, at batch 256 and length 128.
"""

import tempfile
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch.nn.functional import cross_entropy, normalize

import embedfit
from benchmarks.harness import has_gpu, measure_seconds, report_ratios, run_isolated
from benchmarks.training import build_trainer_config, get_warmup_steps, measure_steps
from embedfit.config.arguments import ConversionArguments, ConversionStageConfig, DataArguments, EncoderArguments
from embedfit.data.loading import DataReader
from embedfit.encoding.torch.adapters import make_trainable
from embedfit.encoding.torch.backend import TorchBackend
from embedfit.encoding.torch.bidirectional import set_causal
from embedfit.models.files import open_model
from embedfit.text.normalization import split_sentences
from embedfit.text.tokens import unpack_token_ids
from embedfit.training.step import GradCacheStep
from embedfit.training.text_objectives import MaskedNextToken, SimCse
from embedfit.utils.process import ProcessGroup

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROBE_TEXTS = ["A short sentence.", "Another one, which is rather longer than the first."]


@dataclass
class Job:
    model: str
    stage: str
    texts: list
    length: int
    steps: int

    @property
    def dropout(self):
        return 0.3 * (self.stage == "simcse")


def _measure_embedfit(job):
    """Return the step times, and what the baseline must reproduce: the first loss and its masks, or embeddings."""
    backend = TorchBackend(open_model(job.model), EncoderArguments(), training=True, language_head=job.stage == "mntp")
    set_causal(backend, False)
    size = ConversionStageConfig(steps=job.steps, batch_size=len(job.texts), tokens=job.length, lr=2e-5)
    settings = build_trainer_config(backend, "lora")
    make_trainable(backend.model, settings)
    if job.stage == "simcse":
        vectors = embedfit.Encoder.from_backend(backend, EncoderArguments()).encode(PROBE_TEXTS)
        objective = SimCse(job.texts, backend, size, 0.05, 0)
        return (
            measure_steps(GradCacheStep(backend, settings, ProcessGroup(), job.dropout), objective, job.steps)[1],
            vectors,
            None,
        )
    objective = MaskedNextToken(job.texts, backend, ConversionArguments(), size, 0)
    labels = []
    compute_loss = objective.compute_loss
    objective.compute_loss = lambda states, targets: labels.append(targets.tolist()) or compute_loss(states, targets)
    first_loss, times = measure_steps(GradCacheStep(backend, settings, ProcessGroup()), objective, job.steps)
    masks = {}
    for span, label in zip(objective.get_batch(0).spans, labels[0], strict=True):
        ids = unpack_token_ids(span.sequence).tolist()
        masks.setdefault(span.sequence, (ids, [-100] * len(ids)))[1][span.end] = label
    return times, first_loss, list(masks.values())


def _measure_baseline(job, masks):
    import peft

    device, dtype = ("cuda", torch.bfloat16) if has_gpu() else ("cpu", torch.float32)
    model_class = transformers.AutoModelForCausalLM if job.stage == "mntp" else transformers.AutoModel
    model = model_class.from_pretrained(job.model, dtype=dtype, attention_dropout=job.dropout).to(device)
    model.config.is_causal = False
    model.config.use_cache = False
    if has_gpu():  # it would not fit otherwise
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    losses = []

    def encode(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=job.length, return_tensors="pt").to(device)
        return normalize((model(**batch)[0].float() * batch["attention_mask"][..., None]).sum(1))

    def run_step():
        if job.stage == "mntp":
            ids, labels = ([torch.tensor(row, device=device) for row in side] for side in zip(*masks, strict=True))
            ids, labels = (torch.nn.utils.rnn.pad_sequence(rows, True, -100) for rows in (ids, labels))
            loss = model(input_ids=ids.clamp(0), attention_mask=ids >= 0, labels=labels).loss
        else:
            scores = 20 * encode(job.texts) @ encode(job.texts).T
            loss = cross_entropy(scores, torch.arange(len(scores), device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    with torch.no_grad():
        probed = encode(PROBE_TEXTS).cpu().numpy() if job.stage == "simcse" else None
    model.train()
    times = [measure_seconds(run_step) for _ in range(job.steps + get_warmup_steps())]
    return times[-job.steps :], losses[0] if probed is None else probed


def _write_7b(directory):
    with torch.device("cuda"):
        config = transformers.LlamaConfig(vocab_size=49_152)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(DECODER).save_pretrained(directory)


def benchmark_unsupervised(options):
    lines = [
        document.body
        for document in DataReader(DataArguments()).stream(options.data / "wikitext-2" / "wiki.test.raw")
        if len(document.body) >= 20
    ]
    sentences = [sentence for line in lines for sentence in split_sentences(line) if len(sentence) >= 20]
    with tempfile.TemporaryDirectory() as directory:
        model = directory if has_gpu() else DECODER
        sizes = (256, 256) if has_gpu() else (16, 32)
        length = 128 if has_gpu() else 64
        if has_gpu():
            run_isolated(_write_7b, directory)
        for stage, texts, size in zip(("mntp", "simcse"), (lines, sentences), sizes, strict=True):
            chosen = np.random.default_rng(0).permutation(list(dict.fromkeys(texts)))[:size].tolist()
            job = Job(model, stage, chosen, length, options.rounds)
            (times, expected, masks), peak_gib = run_isolated(_measure_embedfit, job)
            (baseline_times, actual), baseline_peak_gib = run_isolated(_measure_baseline, job, masks)
            np.testing.assert_allclose(actual, expected, atol=5e-2 if has_gpu() else 1e-4)
            title = f"{stage} step, {size} texts of up to {length} tokens, peak {peak_gib:.2f} GiB"
            report_ratios(title, times, {f"padded with peft, peak {baseline_peak_gib:.2f} GiB": baseline_times})
