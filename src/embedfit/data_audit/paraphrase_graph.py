"""The transitive closure of paraphrase labels: the unlabeled pairs that the labeled pairs imply."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, product

from embedfit.utils.arrays import UnionFind

_MAX_ENUMERATED_PAIRS = 5_000  # for one class, or between two classes


class ParaphraseGraph:
    """A graph of text ids with positive pairs as edges. A connected component of two or more texts is a class."""

    def __init__(self, pairs: Sequence[tuple[str, str, float]]) -> None:
        # The dicts are ordered sets.
        self._positives = {_sort_pair(left, right): None for left, right, grade in pairs if grade > 0 and left != right}
        self._negatives = {
            _sort_pair(left, right): None for left, right, grade in pairs if grade <= 0 and left != right
        }

        text_ids = list(dict.fromkeys(text_id for left, right, _ in pairs for text_id in (left, right)))
        indices = {text_id: index for index, text_id in enumerate(text_ids)}
        components = UnionFind(len(text_ids))
        for left, right in self._positives:
            components.union(indices[left], indices[right])
        self.component_ids: dict[str, int] = dict(zip(text_ids, components.get_labels().tolist(), strict=True))
        """The component id of each text id."""
        members_by_component = defaultdict(list)
        for text_id, component_id in self.component_ids.items():
            members_by_component[component_id].append(text_id)

        self.classes = {class_id: members for class_id, members in members_by_component.items() if len(members) > 1}
        self.contradictions = [(left, right) for left, right in self._negatives if self._is_connected(left, right)]
        """The negative pairs inside a class."""
        contradicted_ids = {self.component_ids[left] for left, _ in self.contradictions}
        self.consistent_classes = {
            class_id: members for class_id, members in self.classes.items() if class_id not in contradicted_ids
        }
        """The classes without a contradiction. Only these imply pairs."""

    def count_class_links(self) -> int:
        """Count the negative pairs that connect two different classes."""
        endpoints = ({self.component_ids[left], self.component_ids[right]} for left, right in self._negatives)
        return sum(len(component_ids) == 2 and component_ids <= self.classes.keys() for component_ids in endpoints)

    def count_implied_positives(self) -> int:
        total_count = sum(len(members) * (len(members) - 1) // 2 for members in self.consistent_classes.values())
        labeled_count = sum(self.component_ids[left] in self.consistent_classes for left, _ in self._positives)
        return total_count - labeled_count

    def count_implied_negatives(self) -> int:
        total_count = sum(len(left_ids) * len(right_ids) for left_ids, right_ids in self._iter_negative_blocks())
        labeled_count = len(self._negatives) - len(self.contradictions)
        return total_count - labeled_count

    def iter_implied_pairs(self) -> Iterator[tuple[str, str, float]]:
        """Yield the implied pairs with their grades, except those of very large classes, which are only counted."""
        for members in self.consistent_classes.values():
            if len(members) ** 2 <= 2 * _MAX_ENUMERATED_PAIRS:
                for left, right in combinations(members, 2):
                    if _sort_pair(left, right) not in self._positives:
                        yield left, right, 1.0
        for left_ids, right_ids in self._iter_negative_blocks():
            if len(left_ids) * len(right_ids) <= _MAX_ENUMERATED_PAIRS:
                for left, right in product(left_ids, right_ids):
                    if _sort_pair(left, right) not in self._negatives:
                        yield left, right, 0.0

    def find_path(self, source: str, target: str) -> list[str]:
        """Return a shortest path of positive pairs between two texts of the same class."""
        successors = {target: target}  # a breadth-first search backward from `target`
        queue = deque([target])
        while source not in successors:
            text_id = queue.popleft()
            unvisited = [neighbor for neighbor in self._neighbors[text_id] if neighbor not in successors]
            successors |= dict.fromkeys(unvisited, text_id)
            queue.extend(unvisited)
        path = [source]
        while path[-1] != target:
            path.append(successors[path[-1]])
        return path

    @cached_property
    def _neighbors(self) -> dict[str, list[str]]:
        neighbors = defaultdict(list)
        for left, right in self._positives:
            neighbors[left].append(right)
            neighbors[right].append(left)
        return neighbors

    def _is_connected(self, left: str, right: str) -> bool:
        return self.component_ids[left] == self.component_ids[right]

    def _get_equivalents(self, text_id: str) -> list[str]:
        """Return the members of the text's class if it is consistent, and otherwise only the text."""
        return self.consistent_classes.get(self.component_ids[text_id], [text_id])

    def _iter_negative_blocks(self) -> Iterator[tuple[list[str], list[str]]]:
        """Yield each two sets of equivalent texts that a negative pair connects. All pairs across them are negative."""
        seen_blocks = set()
        for left, right in self._negatives:
            left_ids = self._get_equivalents(left)
            right_ids = self._get_equivalents(right)
            block_key = _sort_pair(left_ids[0], right_ids[0])
            if not self._is_connected(left, right) and block_key not in seen_blocks:
                seen_blocks.add(block_key)
                yield left_ids, right_ids


def _sort_pair(left: str, right: str) -> tuple[str, str]:
    return (left, right) if left <= right else (right, left)
