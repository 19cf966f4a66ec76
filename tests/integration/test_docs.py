"""The examples in the documentation run as they are written, and its links resolve."""

import json
import logging
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import tiny

import embedfit

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def read_shell_commands(page):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def run_python_blocks(page):
    """Run the page's Python blocks as one program, and return its variables."""
    variables = {}
    exec("\n".join(read_code_blocks(page, "python")), variables)
    return variables


def test_python_api_examples_run(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with caplog.at_level(logging.INFO, "embedfit"):  # restores the level that an example changes
        variables = run_python_blocks("docs/api.md")
    assert variables["results"].queries == 2


def write_tutorial_inputs():
    rows = [{"question": row["query"], "answer": row["document"][:9]} for row in tiny.task_rows(4, 4)]
    tiny.write_csv(Path("tickets.csv"), rows)
    tiny.write_csv(Path("intents.csv"), [{"text": row["question"], "intent": row["answer"][:4]} for row in rows])
    for name in ("ours", "theirs"):
        tiny.write_csv(Path(f"{name}.csv"), [{"id": f"{name}{n}", "name": tiny.text(3, n)} for n in range(12)])
    tiny.write_csv(Path("mapping.csv"), [{"one": f"ours{n}", "other": f"theirs{n}"} for n in range(12)])
    Path("manuals").mkdir()
    for n in range(8):
        Path(f"manuals/{n}.md").write_text(f"# {tiny.text(2, n)}\n\n{tiny.text(6, n)}")
    Path("log.txt").write_text("\n".join(tiny.text(3, n) for n in range(8)))


def test_tutorial_commands_run(cli, tmp_path, monkeypatch):
    """`serve` is skipped here, because tests/integration/test_serve.py runs it."""
    monkeypatch.chdir(tmp_path)
    write_tutorial_inputs()
    commands = [
        command
        for command in read_shell_commands("docs/tutorial.md")
        if not command.startswith(("curl", "embedfit serve"))
    ]
    assert len(commands) >= 14
    for command in commands:
        status, _, error = cli(*shlex.split(command)[1:])
        assert status == 0, (command, error)


def write_manual_inputs(run_directory):
    rows = tiny.task_rows()
    documents = list(dict.fromkeys(row["document"] for row in rows))
    for name in ("texts.txt", "docs.txt"):
        Path(name).write_text("\n".join(documents))
    long_documents = [". ".join(tiny.text(5, f"{n} {sentence}") for sentence in range(3)) for n in range(16)]
    Path("long.txt").write_text("\n".join(long_documents))
    Path("log.txt").write_text("\n".join(row["query"] for row in rows))
    for name in ("ours.csv", "theirs.csv"):
        tiny.write_csv(Path(name), [{"text": text} for text in documents])
    Path("queries.jsonl").write_text(json.dumps({"id": "q", "text": rows[0]["query"]}))
    pairs = [
        {"left": tiny.text(9, n), "right": tiny.text(9, n) if n % 2 else "bala", "label": n % 2} for n in range(80)
    ]
    for name in ("labelled.csv", "labeled.csv"):
        tiny.write_csv(Path(name), pairs)
    tiny.write_csv(Path("pairs.csv"), [pair | {"label": pair["label"] * 4.5} for pair in pairs])
    intents = [{"text": row["query"], "intent": row["query"].split()[0]} for row in rows]
    tiny.write_csv(Path("intents.csv"), intents[::2])
    tiny.write_csv(Path("messages.csv"), [*intents[1::2], {"text": tiny.text(5), "intent": "other"}])
    shutil.copy(run_directory / "qrels.tsv", "qrels.txt")
    shutil.copy(run_directory / "rankings/base.trec", "old.trec")
    shutil.copy(run_directory / "rankings/fitted.trec", "new.trec")


def test_manual_commands_run(cli, bert, models, task, fitted, tmp_path, monkeypatch):
    """Placeholders are replaced with tiny models and datasets. Commands that need the network are skipped."""
    monkeypatch.chdir(tmp_path)
    write_manual_inputs(fitted)
    default_replacements = {
        "DATA": task,
        "DOCS": "docs.txt",
        "TEXT": "texts.txt",
        "RUN": fitted,
        "RUN/model": fitted / "model",
    }
    replacements_by_page = {
        "scoring": {"MODEL": bert, "RUN": "scored"},
        "recipes": {"fit": f"fit --model {bert} --trial", "RUN": "quick", "RUN/recipe.toml": "quick/recipe.toml"},
        "long-documents": {"evaluate": f"evaluate --model {bert}"},
        "run-folder": {"--rerun": f"--rerun --data {task} --model {bert}"},
        "deployment": {"match": f"match --model {bert}", "OLD": fitted, "NEW": fitted},
        "size": {"INDEX": "binary-index"},
        "no-labels": {
            "label": f"label --model {bert}",
            "fit": f"fit --model {bert} --trial",
            "RUN": "unlabeled",
            "DOCS": "long.txt",
            "pairs.csv": "synthetic.csv",
        },
        "hybrid": {"INDEX": "hybrid-index"},
        "routing": {
            "evaluate": f"evaluate --model {bert}",
            "fit": f"fit --model {bert}",
            "RUN": "routed",
            "RUN/model": "routed/model",
            "INDEX": "routes",
        },
        "decoders": {
            "MODEL": f"{models('llama')} --mntp-steps 1 --simcse-steps 1",
            "RUN": "converted",
            "RUN/model": "converted/model",
            "RUN2": "continued --trial",
        },
    }
    for page, page_replacements in replacements_by_page.items():
        replacements = default_replacements | page_replacements
        commands = [line for line in read_shell_commands(f"docs/{page}.md") if not re.search("hf:|--task|://", line)]
        assert commands, page
        for command in commands:
            words = [str(replacements.get(word, shlex.quote(word))) for word in shlex.split(command, comments=True)]
            status, _, error = cli(*shlex.split(" ".join(words))[1:])
            assert status == 0, (page, command, error)

    variables = run_python_blocks("docs/deployment.md")
    assert variables["ids"][0] == embedfit.search("INDEX", "a question")[0].id


def write_arguana_inputs():
    """Write a few debates in the layout of ArguAna Counterargs, and a test set in BEIR's layout."""
    for n in range(12):
        directory = Path("02-extracted-arguments", "training" if n < 8 else "validation", "theme", f"debate{n}", "pro")
        directory.mkdir(parents=True)
        (directory / "01a-point.txt").write_text(tiny.text(9, n))
        (directory / "01b-counter.txt").write_text(tiny.text(9, 100 + n))
    corpus = {f"d{n}": tiny.text(9, f"d{n}") for n in range(4)}
    queries = {f"q{n}": tiny.text(9, f"q{n}") for n in range(4)}
    tiny.write_beir(Path("arguana"), corpus, queries, test=[(f"q{n}", f"d{n}", 1) for n in range(4)])
    shutil.make_archive("arguana", "zip", ".", "arguana")


def write_mrpc_inputs():
    Path("mrpc").mkdir()
    for split, row_count in (("train", 12), ("dev", 30), ("test", 6)):
        texts = [tiny.text(6, f"{split}{n}") for n in range(row_count)]
        rows = [
            {"Quality": n % 2, "#1 String": text, "#2 String": f"{text} ." if n % 2 else tiny.text(6, text)}
            for n, text in enumerate(texts)
        ]
        tiny.write_csv(Path("mrpc", f"{split}.tsv"), rows, delimiter="\t")


@pytest.mark.parametrize(
    ("example", "write_inputs", "run_name", "expected_pair_count"),
    [("arguana", write_arguana_inputs, "affine", 16), ("mrpc", write_mrpc_inputs, "online", 48)],
)
def test_example_commands_run(cli, bert, tmp_path, monkeypatch, example, write_inputs, run_name, expected_pair_count):
    """The commands run with a tiny model, on generated files that have the layout of the real dataset."""
    monkeypatch.chdir(tmp_path)
    write_inputs()
    for program, *arguments in map(shlex.split, read_shell_commands(f"examples/{example}/README.md")):
        if program == "python":
            monkeypatch.setattr("sys.argv", arguments)
            runpy.run_path(ROOT / arguments[0], run_name="__main__")
        else:
            status, _, error = cli(*arguments, "--model", bert)
            assert status == 0, (arguments, error)
    assert embedfit.verify(f"runs/{run_name}").ok
    splits = json.loads(Path("runs", run_name, "audit.json").read_text())["splits"]
    assert sum(split["pairs"] for split in splits.values()) == expected_pair_count


def read_heading_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_and_options_exist(cli, page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in read_heading_anchors(target), f"{path}#{anchor}"
    for command_name, arguments in re.findall(r"embedfit (\w+)([^#\n]*)", "\n".join(read_shell_commands(page))):
        status, help_text, _ = cli(command_name, "--help")
        assert status == 0
        unknown_flags = set(re.findall(r"--[\w-]+", arguments)) - set(re.findall(r"--[\w-]+", help_text))
        assert not unknown_flags, command_name
