"""Reservoir sampling."""

from random import Random


class Reservoir[T](list[T]):
    """A uniform random sample of at most `capacity` items of a stream."""

    def __init__(self, capacity: int, seed: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.seen_count = 0
        self._rng = Random(seed)

    def offer(self, item: T) -> None:
        """Add `item` with probability `capacity / seen_count`, replacing a random item if the sample is full."""
        self.seen_count += 1
        if len(self) < self.capacity:
            self.append(item)
        elif (index := self._rng.randrange(self.seen_count)) < self.capacity:
            self[index] = item
