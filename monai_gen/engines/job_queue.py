"""Jobs for whichever rank comes free."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from monai_gen import distributed


class JobQueue:
    """Iterates over the jobs that this rank takes. The jobs of a group go to one rank together.

    Attributes:
        current: the group of the job that was given out last.
    """

    def __init__(self, groups: Sequence[Sequence[Any]]) -> None:
        self.groups = groups
        self.restart(distributed.Counters())

    def __len__(self) -> int:
        """The jobs of all ranks."""
        return sum(map(len, self.groups))

    def restart(self, counters: distributed.Counters) -> None:
        # Each rank starts with a group of its own, so that a quick one cannot take all of a short list.
        self._counters, self._held = counters, deque(distributed.shard(self.groups)[:1])
        self.current: Sequence[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        while self._held or self._take():
            self.current = self._held.popleft()
            yield from self.current

    def upcoming(self, count: int) -> list[Sequence[Any]]:
        """Reserve up to ``count`` groups after the current one, to prepare them."""
        ranks = distributed.world_size()
        # The last ones are not reserved: they would wait here while another rank is idle.
        while len(self._held) < count and len(self.groups) - ranks - self._counters.add("taken", 0) >= ranks:
            self._take()
        return list(self._held)[:count]

    def _take(self) -> bool:
        index = distributed.world_size() + self._counters.add("taken") - 1
        self._held.extend(self.groups[index : index + 1])
        return index < len(self.groups)

    def count_done(self) -> int:
        """Count a job as done, and return how many all ranks have done."""
        return self._counters.add("done")
