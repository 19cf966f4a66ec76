"""Model-written sample data, and helpers that read it."""

import csv
import io

from embedfit.config.arguments import DataArguments
from embedfit.data.loading import DataReader

ROWS = [
    ("Where is the café, please?", 'Next to the "Grüne" door; turn left.', 1),
    ("How much is it?", "It’s £5,\nor less", 0),
    ("007", "A number that stays text", 1),
]
HEADER = ("question", "answer", "label")
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FAQ_PAIRS = [("How do I reset my PIN?", "Choose Reset PIN in the app."), ("Where is my card?", "A card comes by post.")]
QUESTIONS = ["kettle leaks water", "toaster burns bread", "blender makes noise", "fridge feels warm"]
ANSWERS = [
    "A kettle that leaks needs a new seal",
    "Turn the toaster down if it burns",
    "Tighten the jar of a blender against noise",
    "Defrost a fridge that is too warm",
]
NUMBERED_PAIRS = list(enumerate(zip(QUESTIONS, ANSWERS, strict=True)))


def format_csv(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **dialect).writerows(rows)
    return text.getvalue()


def write_file(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


def read_splits(data, corpus=None, **options):
    return DataReader(DataArguments(**options)).read(data, corpus=corpus)


def read_rows(data, corpus=None, **options):
    return DataReader(DataArguments(**options)).read(data, corpus=corpus)["train"].rows


def read_pairs(data, **options):
    return [(row.query, row.document and row.document.text) for row in read_rows(data, **options)]


def read_triples(data, **options):
    return [(row.query, row.document.body, row.grade) for row in read_splits(data, **options)["train"].rows]


def read_relevant_pairs(data, **tables):
    [split] = DataReader(DataArguments()).read(data, **tables).values()
    return [(row.query, row.document.text) for row in split.rows if row.grade > 0]


def read_texts(data, **options):
    return {name: document.text for name, document in DataReader(DataArguments(**options)).read_texts(data).items()}
