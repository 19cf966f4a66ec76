"""Tiny models with random weights, and synthetic data for them."""

import csv
import json
import os
import subprocess
import sys
import textwrap
from random import Random

WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in ("la", "mo", "ri", "su", "ne")]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gpt2"]
SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]


def text(size, seed=0):
    return " ".join(Random(seed).choices(WORDS, k=size))


TEXTS = ["", " ", text(1), text(5, 1), text(5, 2), text(12, 3), text(29, 4), text(45, 5), text(150, 6)]


def task_rows(answers=16, each=8):
    rng = Random(0)
    rows = []
    for topic in range(answers):
        document = " ".join(rng.sample(WORDS[100:200], 9))
        for _ in range(each):
            rows.append({"query": " ".join([WORDS[topic]] * 2 + rng.sample(WORDS[200:], 3)), "document": document})
    return rows


def write_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_beir(directory, corpus, queries, **qrels):
    (directory / "qrels").mkdir(parents=True)
    for name, texts in (("corpus", corpus), ("queries", queries)):
        rows = [
            {"_id": key, **(content if isinstance(content, dict) else {"text": content})}
            for key, content in texts.items()
        ]
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for split, rows in qrels.items():
        lines = ["query-id\tcorpus-id\tscore", *("\t".join(map(str, row)) for row in rows)]
        (directory / "qrels" / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    return directory


def make_tokenizer(style="wordpiece", padding_side="right", template="[CLS] $A [SEP]"):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    sample = [" ".join(WORDS), "query: passage: One. Two. Three _", "東京です。大阪です"]
    if style == "wordpiece":
        letters = "abcdefghijklmnopqrstuvwxyz0123456789"
        pieces = [*SPECIALS, *WORDS, "query", "passage", *letters, *(f"##{c}" for c in letters), *":.?_東京大阪。"]
        tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif style == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=SPECIALS, initial_alphabet=alphabet)
        tokenizer.train_from_iterator(sample, trainer)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=200, special_tokens=SPECIALS, unk_token="[UNK]")
        tokenizer.train_from_iterator(sample, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("[CLS]", 0), ("[SEP]", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        eos_token="[SEP]",
        unk_token="[UNK]",
        padding_side=padding_side,
        model_input_names=["input_ids", "attention_mask"],
    )


def make_model(directory, kind, *, pooling="mean", dense=False, prompts=None, include_prompt=True, **tokenizing):
    """Save a model with `max_seq_length` 32 and 64 positions. A decoder is saved as a causal language model."""
    import torch
    import transformers

    decoder = kind in DECODERS
    tokenizer = make_tokenizer(**{"template": "[CLS] $A" if decoder else "[CLS] $A [SEP]", **tokenizing})
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
    sizes |= {"vocab_size": len(tokenizer), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    sizes |= {"hidden_dim": 64} if kind == "distilbert" else {"intermediate_size": 64}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1} if decoder else {}
    sizes |= {"sliding_window": 6} if kind in ("mistral", "gemma3_text") else {}
    if kind == "modernbert":
        sizes |= {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = (transformers.AutoModelForCausalLM if decoder else transformers.AutoModel).from_config(config)
    if not decoder:
        for name, weight in model.named_parameters():  # attention that is far from uniform, so that faults show
            if weight.ndim == 2 and "embed" not in name:
                torch.nn.init.normal_(weight, std=0.12)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    if decoder and pooling == "mean":
        return directory

    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(directory), max_seq_length=32), modules.Pooling(32, pooling, include_prompt)]
    parts += [modules.Dense(parts[1].get_embedding_dimension(), 24)] * dense
    target = directory.with_name(directory.name + "-st")
    SentenceTransformer(modules=parts, prompts=prompts, device="cpu").save(str(target), create_model_card=False)
    return target


def stock_vectors(model, texts, role="document"):
    from sentence_transformers import SentenceTransformer

    baseline = SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": "float32"})
    return getattr(baseline, f"encode_{role}")(texts, normalize_embeddings=True)


def weights_of(run):
    from safetensors.numpy import load_file

    return load_file(run / "model" / "model.safetensors")


def run_python(code, *arguments, timeout=120, **environment):
    """Run a program in a new process, and return the `CompletedProcess`."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=timeout)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def loop_settings(**changes):
    from embedfit.config.arguments import TrainerConfig

    return TrainerConfig(**{"method": "full", "lr": 1e-3, "batch_size": 1, "memory_tokens": 2**62, "seed": 0} | changes)


def example_settings(**changes):
    from embedfit.config.arguments import SamplingConfig

    return SamplingConfig(**{"loss": "contrastive", "negatives": 0, "stand_in_titles": 0.0} | changes)
