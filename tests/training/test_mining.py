"""Hard-negative mining."""

from training.support import build_dataset

from embedfit import Encoder
from embedfit.evaluation.evaluator import get_documents
from embedfit.retrieval.dense import encode_corpus
from embedfit.training.mining import mine_hard_negatives


def test_mining_skips_positives_and_likely_false_negatives():
    positive = (
        "To reset the PIN of your bank card, open the app, choose Cards, tap Reset PIN and confirm with your "
        "fingerprint. The new PIN works at once at every cash machine and in every shop."
    )
    corpus = {
        "positive": positive,
        "near-duplicate": positive + " Thank you.",
        "paraphrase": "To reset your bank card's PIN, open the app, pick Cards, tap Reset PIN, then confirm with a "
        "fingerprint. The new PIN works immediately at all cash machines and in all shops.",
        "unlabeled-positive": "Forgot your PIN? Call us and we will send you a reminder of your PIN.",
        "hard-negative": "To order a new bank card, open the app and choose Cards.",
        "easy-negative": "Our offices are closed on public holidays.",
    }
    dataset = build_dataset([{"query": "I forgot my PIN", "document_id": "positive"}], corpus)
    mined = mine_hard_negatives(encode_corpus(Encoder(), get_documents(dataset)), dataset, 30, "text")
    assert [dataset.document_ids[index] for index in mined.negatives[0]] == ["hard-negative", "easy-negative"]
    false_negatives = {dataset.document_ids[index] for index in mined.false_negatives[0]}
    assert false_negatives == {"near-duplicate", "paraphrase", "unlabeled-positive"}
