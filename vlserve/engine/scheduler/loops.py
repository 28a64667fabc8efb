"""Notices when an output has fallen into a loop."""

from collections import defaultdict, deque

from vlserve.types import RepetitionDetection


class LoopDetector:
    """A token costs as many steps as it has copies within the longest block, at any length."""

    def __init__(self, rule: RepetitionDetection) -> None:
        self._rule = rule
        self._count = 0
        self._places: defaultdict[int, deque[int]] = defaultdict(deque)  # by token
        # By period, for how many tokens the output has equalled itself that many tokens earlier.
        self._runs: dict[int, int] = {}

    def feed(self, token: int) -> bool:
        """Whether the output ends in a loop with this token."""
        rule, here, places = self._rule, self._count, self._places[token]
        while places and here - places[0] > rule.max_size:
            places.popleft()
        periods = (here - place for place in places if here - place >= rule.min_size)
        self._runs = {period: self._runs.get(period, 0) + 1 for period in periods}
        places.append(here)
        self._count += 1
        return any(run >= period * (rule.min_count - 1) for period, run in self._runs.items())
