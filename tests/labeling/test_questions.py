from collections import Counter

from embedfit.labeling.chat import Failure, FailureReason
from embedfit.labeling.passages import Passage
from embedfit.labeling.prompts import MAX_PROMPT_TOKENS, estimate_tokens
from embedfit.labeling.questions import build_question_prompt, filter_questions


def test_unusable_questions_are_dropped_and_counted():
    passage = Passage("d", "Cards arrive by post within five working days. The passage of the bill took a year.")
    results = [
        ["1. A full question: When will my card come?", "2) when will my card come", "According to the passage, how?"],
        ["Cards arrive by post within five working days?", "How long did the passage\nof that law take?\ud800"],
        ["What does the text say about cards?", "東京からカードはいつ届きますか", "この文章の主題は"],
        Failure(FailureReason.EMPTY),
    ]
    dropped = Counter()
    assert [query.text for query in filter_questions([passage] * 4, results, [], dropped)] == [
        "When will my card come?",
        "How long did the passage of that law take?",
        "東京からカードはいつ届きますか",
    ]
    assert dropped == {"duplicate": 1, "about the passage": 3, "copied": 1, "empty": 1}


def test_long_title_and_examples_fit_the_token_budget(cache):
    prompt = build_question_prompt(Passage("d", "title " * 9000), ["example " * 9000], cache)
    assert 2500 < estimate_tokens(prompt.text) <= MAX_PROMPT_TOKENS
