"""Write an example of every stored format, on tiny models: python tests/releases/write.py VERSION

Run it once with each release's source, and commit the archive. `test_releases.py` opens every archive here.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random

ARCHIVE_DIRECTORY = Path(__file__).resolve().parent
sys.path.insert(0, str(ARCHIVE_DIRECTORY.parent))
os.environ["EMBEDFIT_CACHE_GB"] = "0"

import tiny  # noqa: E402

import embedfit  # noqa: E402

FIT = {"model": "encoder", "lr": 5e-3, "epochs": 3, "batch_size": 16}
CONVERT = {"validation": "task.csv", "mntp_steps": 2, "simcse_steps": 2, "lora_rank": 2}
HYBRID = {"model": "encoder", "method": "query", "lr": 1e-3, "epochs": 1, "batch_size": 16}
ROUTING = {**HYBRID, "method": "full", "lr": 1e-4, "none": "other"}
LABEL = {"documents": "beir", "out": "label/pairs.csv", "llm_model": "small", "model": "encoder", "count": 12}
GRADING = {**LABEL, "out": "label/graded.csv", "queries": "log.txt", "candidates": 3}


class MockChatHandler(BaseHTTPRequestHandler):
    """Reply to a grading prompt with grades, and to any other prompt with questions made of its words."""

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        words = re.findall(r"\w+", prompt.split("</text>")[0])[1:]
        if "<text number=" in prompt:
            content = "1: 3\n2: 1\n3: 0"
        else:
            content = "\n".join(f"{start + 1}. {' '.join(words[start::9])}?" for start in range(3))
        body = json.dumps({"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


def build_mixed_rows():
    """Return pairs of which a third each need the training-query kNN, BM25 and character n-gram signals."""
    rows = tiny.task_rows(each=24)
    for index, row in enumerate(rows):
        words = Random(index).sample(row["document"].split(), 3)
        variants = [row["query"], f"{' '.join(words[:2])} {tiny.text(3, index)}", "".join(words)]
        row["query"] = variants[index % 3]
    return rows


def write_inputs():
    rows = tiny.task_rows()
    tiny.write_csv(Path("task.csv"), rows)
    documents = list(dict.fromkeys(row["document"] for row in rows))
    bodies = [f"{document} {tiny.text(30, index)}" for index, document in enumerate(documents)]
    corpus = {f"doc {index}": {"title": tiny.text(2, index), "text": body} for index, body in enumerate(bodies)}
    queries = {f"q{index}": tiny.text(4, index) for index in range(6)}
    tiny.write_beir(Path("beir"), corpus, queries, test=[(f"q{index}", f"doc {index}", 1) for index in range(6)])
    Path("text.txt").write_text("\n".join(tiny.text(9, seed) for seed in range(40)))
    Path("log.txt").write_text("\n".join(queries.values()))
    tiny.write_csv(Path("mixed.csv"), build_mixed_rows())
    tiny.write_csv(
        Path("answers.csv"), [{"id": f"a{index}", "text": document} for index, document in enumerate(documents)]
    )
    messages = [
        {"text": f"{tiny.WORDS[index % 12]} {tiny.text(4, index)}", "intent": f"intent {index % 6}"}
        for index in range(240)
    ]
    messages += [{"text": tiny.text(5, 100 + index), "intent": "other"} for index in range(20)]
    tiny.write_csv(Path("intents.csv"), messages)
    with tempfile.TemporaryDirectory() as temporary_directory:
        shutil.copytree(tiny.make_model(Path(temporary_directory, "bert"), "bert"), "encoder")
    tiny.make_model(Path("decoder"), "llama")


def write_stored_formats():
    embedfit.fit("task.csv", "fit", method="lora", lora_rank=2, **FIT)
    embedfit.fit("task.csv", "paused", stop_after_epoch=1, **FIT)
    embedfit.evaluate("beir", ["bm25", "encoder"], long=["mean", "late"], fuse=True, out="evaluate")
    embedfit.convert("decoder", "text.txt", "convert", **CONVERT)
    embedfit.index("beir", "index", "fit/model", long="chunks")
    embedfit.export("fit/model", "export")
    embedfit.fit("mixed.csv", "hybrid", **HYBRID)
    embedfit.fit("intents.csv", "routing", **ROUTING)
    embedfit.index("answers.csv", "hybrid-index", "hybrid")
    embedfit.index("beir", "binary-index", "encoder", vectors="binary")
    embedfit.index("intents.csv", "routing-index", "routing")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockChatHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for arguments in (LABEL, GRADING):
            embedfit.label(llm=f"http://127.0.0.1:{server.server_port}/v1", **arguments)
        server.shutdown()


def search_index(index):
    queries = [row["query"] for row in build_mixed_rows()[::50]] + [tiny.text(4)]
    return {query: [[hit.id, hit.score] for hit in embedfit.search(index, query, top=5)] for query in queries}


def write_expected_results():
    """Write `expected.json`: the embeddings, hits and scores that the release computes from the stored files."""
    shutil.copytree("paused", "resumed")
    resumed = embedfit.fit("task.csv", "resumed", **FIT)
    models = ["fit/model", "fit/adapter", "convert/model", "convert/adapters/simcse", "export", "resumed/model"]
    expected = {
        "fit": FIT,
        "convert": CONVERT,
        "hybrid": HYBRID,
        "routing": ROUTING,
        "label": LABEL,
        "grading": GRADING,
        "indexes": {index: search_index(index) for index in ("hybrid-index", "binary-index", "routing-index")},
        "vectors": {model: embedfit.Encoder(model).encode(tiny.TEXTS[2:], "query").tolist() for model in models},
        "resumed": resumed["fitted"].measures,
        "search": [[hit.id, hit.score, hit.passage] for hit in embedfit.search("index", tiny.text(4))],
    }
    Path("expected.json").write_text(json.dumps(expected))
    shutil.rmtree("resumed")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as working_directory:
        os.chdir(working_directory)
        write_inputs()
        write_stored_formats()
        write_expected_results()
        shutil.make_archive(str(ARCHIVE_DIRECTORY / sys.argv[1]), "zip", working_directory)
        os.chdir(ARCHIVE_DIRECTORY)
