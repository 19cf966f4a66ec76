import threading
from http.server import ThreadingHTTPServer

import pytest
from labeling.support import API_KEY, DOCUMENTS, MockChatHandler, generate_questions

import embedfit
from embedfit.config.options import LabelOptions
from embedfit.labeling.cache import ReplyCache
from embedfit.labeling.llm import LanguageModel
from embedfit.labeling.passages import Passage
from embedfit.labeling.questions import build_question_prompt


@pytest.fixture
def server(monkeypatch):
    """A mock chat completions server on loopback."""
    monkeypatch.setenv("EMBEDFIT_LLM_API_KEY", API_KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), MockChatHandler) as server:
        server.requests = []
        server.lock = threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.build_reply = generate_questions
        server.handle_error = lambda *_: None  # Clients disconnect after a timeout.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cache(tmp_path):
    return ReplyCache(tmp_path / "empty.replies", "small", None)


@pytest.fixture
def run_prompts(server, tmp_path):
    """Run question prompts for the first documents, without loading an embedding model."""

    def run(prompt_count=12, documents=DOCUMENTS, **options):
        options = {"llm": server.url, "llm_model": "small", **options}
        llm = LanguageModel(LabelOptions(documents, "pairs.csv", **options), tmp_path / ".pairs.csv.replies")
        passages = [Passage(*item) for item in documents.items()][:prompt_count]
        return llm.run_prompts([build_question_prompt(passage, [], llm.cache) for passage in passages])

    return run


@pytest.fixture
def run_label(server, bert, tmp_path):
    def run(documents=DOCUMENTS, **options):
        options = {"llm": server.url, "llm_model": "small", "model": bert, **options}
        return embedfit.label(documents, tmp_path / "pairs.csv", **options)

    return run
