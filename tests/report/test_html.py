"""`report.html`: its content, its escaping and its behavior in a browser."""

import csv
import io
import json
import re
import shutil
from pathlib import Path
from random import Random
from typing import NamedTuple

import pypdf
import pytest
import tiny

import embedfit
from embedfit.metrics.results import ModelSelection
from embedfit.report.html import detect_overfitting

MARKUP = '=1+1 </script><script>document.title="broken"</script><img src=x onerror="alert(1)">'


class Scenario(NamedTuple):
    run: Path
    advice_prefix: str


@pytest.fixture(scope="module")
def markup_run(bert, tmp_path_factory):
    """A run whose queries, documents and groups contain HTML and a spreadsheet formula."""
    rows = [
        {
            "query": f"{MARKUP if index % 8 == 0 else MARKUP[:4]} {row['query']}",
            "document": row["document"] + MARKUP[:22],
            "group": f"<b>{index}",
        }
        for index, row in enumerate(tiny.task_rows())
    ]
    run = tmp_path_factory.mktemp("markup")
    test_rows = [{**row, "group": f"{MARKUP} {index % 2}"} for index, row in enumerate(rows[::4])]
    embedfit.fit([*rows, rows[1]], run, test=test_rows, model=bert, lr=5e-3, epochs=4)
    return run


@pytest.fixture(scope="module", params=["better", "worse", "not significant", "three systems", "routing"])
def scenario(request, bert, fitted, task, tmp_path_factory):
    run = tmp_path_factory.mktemp("report")
    rows = tiny.task_rows()
    if request.param == "better":
        return Scenario(fitted, "Deploy the")
    if request.param == "worse":  # each query quotes a document, but training pairs it with the next document
        quotes = [" ".join(Random(index).sample(row["document"].split(), 6)) for index, row in enumerate(rows)]
        mislabeled_pairs = [(quotes[index - 8], row["document"]) for index, row in enumerate(rows) if index % 4]
        test_pairs = [(quotes[index], row["document"]) for index, row in enumerate(rows) if not index % 4]
        embedfit.fit(mislabeled_pairs, run, test=test_pairs, model=bert, lr=5e-3, epochs=12)
        return Scenario(run, "Do not deploy:")
    if request.param == "not significant":
        embedfit.fit(rows[1::2], run, test=rows[:32:8], model=bert, lr=5e-3, epochs=4)
        return Scenario(run, "Do not deploy yet")
    if request.param == "three systems":
        embedfit.evaluate(task, ["bm25", bert, fitted / "model"], out=run, keep_trained=True)
        return Scenario(run, "Use ")
    intents = [
        {"text": row["query"], "intent": f"a_rather_long_name_of_a_class_{index // 6}"}
        for index, row in enumerate(rows)
    ]
    embedfit.fit(intents, run, model=bert, epochs=1)
    return Scenario(run, "D")  # "Deploy" or "Do not deploy"


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("requires Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def open_in_phone_viewport(browser, run):
    page = browser.new_page(viewport={"width": 360, "height": 740}, offline=True)
    page.goto((run / "report.html").as_uri())
    return page


def read_per_query_rows(run):
    with (run / "per-query.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_report_has_all_sections_in_order_and_no_external_resources(markup_run):
    html = (markup_run / "report.html").read_text()
    markers = [
        "The top result is relevant",
        "Next step: ",
        "95% confidence intervals",
        "lower is better",
        "Seen and unseen",
        "By group",
        "Training loss",
        'class="selected"',
        "embedfit fit",
        "Revision",
        "Date",
        "Data audit",
        "<h2>Test queries",
    ]
    positions = [html.index(marker) for marker in markers]
    assert positions == sorted(positions)
    assert not re.search(r"https?:|<link|<img", html)


def test_user_text_is_escaped_in_html_and_csv(markup_run):
    html = (markup_run / "report.html").read_text()
    assert html.count("<script") == html.count("</script") == 1
    assert "&lt;/script&gt;" in html
    cells = [cell for row in read_per_query_rows(markup_run) for cell in row.values()]
    assert not any(cell.startswith("=") for cell in cells)
    assert any(cell.startswith("'=1+1") for cell in cells)


def test_narrow_viewport_shows_verdict_first_without_overflow(browser, scenario):
    page = open_in_phone_viewport(browser, scenario.run)
    results = json.loads((scenario.run / "results.json").read_text())
    assert page.locator(".verdict p").all_inner_texts() == results["headline"]
    assert results["headline"][1].startswith(scenario.advice_prefix)
    assert page.locator(".verdict").bounding_box()["y"] < 100
    assert page.locator(".query").count() == results["queries"]
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    for width in (360, 720):
        page.set_viewport_size({"width": width, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    overflows = page.evaluate("[...document.body.querySelectorAll('*')].map(node => getComputedStyle(node).overflow)")
    assert not any(re.search("auto|scroll", overflow) for overflow in overflows)


def test_printing_includes_collapsed_sections(browser, scenario):
    page = open_in_phone_viewport(browser, scenario.run)
    pdf_text = "".join(pdf_page.extract_text() for pdf_page in pypdf.PdfReader(io.BytesIO(page.pdf())).pages)
    assert "".join(pdf_text.split()).count("Rank:") == page.get_by_text("Rank:").count() > 0
    assert page.locator("details[open]").count() == 0


def test_search_lists_query_matches_before_document_matches(browser, markup_run):
    page = open_in_phone_viewport(browser, markup_run)
    for query in {row["query"].lstrip("'") for row in read_per_query_rows(markup_run)}:
        page.fill("#filter", query.upper())
        assert page.locator(".query > summary .q").first.inner_text() == query
    page.fill("#filter", "onerror")
    assert page.inner_text("#count") == "16 of 32 queries"
    page.fill("#filter", tiny.task_rows()[0]["document"])
    assert ": 0 by query text, then" in page.inner_text("#count")
    page.fill("#filter", "no such text")
    assert (page.inner_text("#count"), page.locator(".query").count()) == ("No match.", 0)
    assert page.title() == f"{markup_run.name} - embedfit"


def test_status_filter_lists_the_advertised_number_of_queries(browser, markup_run):
    page = open_in_phone_viewport(browser, markup_run)
    _, *labels = page.locator("#status option").all_inner_texts()
    assert labels
    for label in labels:
        page.select_option("#status", label=label)
        assert label.endswith(f"({page.locator('.query').count()})")


def test_query_shows_its_relevant_document_and_each_systems_rank(browser, bert, tmp_path):
    corpus = {f"d{index}": {"title": f"Title {index}", "text": tiny.text(40, index)} for index in range(20)}
    data = tiny.write_beir(tmp_path / "data", corpus, {"q": tiny.text(9, 3)}, test=[("q", "d7", 1)])
    _, model = embedfit.evaluate(data, ["bm25", bert], out=tmp_path / "run", measure="RR").systems
    page = open_in_phone_viewport(browser, tmp_path / "run")
    page.click(".query > summary")
    page.click(".query .doc summary")
    text = page.inner_text(".query")
    assert f"d7 Title 7\n\n{tiny.text(40, 7)}" in text
    assert f"{model.name} {round(1 / model.measures['RR'])}\n" in text
    assert "no system has a relevant top result" in text


def test_report_stays_under_five_megabytes_and_counts_omitted_queries(tmp_path):
    rows = [
        (f"{tiny.text(5, index % 120)} {tiny.text(4, index + 999)}", tiny.text(60, index % 120))
        for index in range(10_000)
    ]
    rows[-1] = ("nothing like it", rows[-1][1])
    assert embedfit.evaluate(rows, "bm25", out=tmp_path, measure="nDCG@10").queries == 10_000
    html = (tmp_path / "report.html").read_text()
    assert len(html.encode()) < 5_000_000
    omitted_count = int(re.search(r"([\d,]+) more are omitted", html)[1].replace(",", ""))
    assert html.count('<details class="query"') + omitted_count == 10_000
    assert "nothing like it" in html


@pytest.mark.parametrize(("final_loss", "expected_count"), [(1.6, 1), (1.1, 0)])
def test_overfitting_is_detected_from_validation_history(final_loss, expected_count):
    selection = ModelSelection(measure="NLL", step=1, steps=2, blend=1, value=1.0, base_value=2.0)
    history = [{"validation": 1.0}, {"validation": final_loss}]
    assert len(list(detect_overfitting(selection, history))) == expected_count
