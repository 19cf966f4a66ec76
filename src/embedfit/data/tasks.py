"""The supported tasks, and the behavior that depends on the task."""

from enum import StrEnum

from embedfit.metrics.measures import RANKING_MEASURES, ROUTING_MEASURES


class Task(StrEnum):
    """What a dataset measures. It is inferred once, when the data is loaded."""

    SEARCH = "search"
    ROUTE = "route"
    PARAPHRASE = "paraphrase"
    SIMILARITY = "similarity"

    @property
    def default_measures(self) -> tuple[str, ...]:
        """The measures to report. The first one is the primary measure."""
        if self.scores_pairs:
            return ("Spearman",)
        return ROUTING_MEASURES if self.predicts_classes else (*RANKING_MEASURES, "NLL")

    @property
    def scores_pairs(self) -> bool:
        """Whether labels are graded similarities of pairs, so that a label of 0 is a score and not a negative."""
        return self is Task.SIMILARITY

    @property
    def predicts_classes(self) -> bool:
        """Whether the corpus holds the training examples, and a query gets the class of its nearest one."""
        return self is Task.ROUTE

    @property
    def is_symmetric(self) -> bool:
        """Whether relevance is an equivalence relation, so that splits keep each cluster of paraphrases together."""
        return self is Task.PARAPHRASE

    @property
    def has_document_corpus(self) -> bool:
        """Whether queries and documents are different kinds of text, and all splits can share one corpus."""
        return self is Task.SEARCH

    @property
    def supports_hybrid(self) -> bool:
        return self in (Task.SEARCH, Task.ROUTE)


TASK_DESCRIPTIONS = {
    Task.SEARCH: "each query ranks the documents",
    Task.ROUTE: "each message gets the class of its nearest training example",
    Task.PARAPHRASE: "each text ranks the others",
    Task.SIMILARITY: "the labels are correlated with the cosine similarities",
}
