"""Which trial goes to which worker. Building an environment is slow, so trials follow their task."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Placement(Generic[Item]):
    def __init__(self, items: Iterable[tuple[Hashable, Item]]) -> None:
        """Each item comes with the name of its environment."""
        # The environments that each worker has.
        self.cached: defaultdict[str, set[Hashable]] = defaultdict(set)
        self._queues: dict[Hashable, deque[Item]] = {}
        for environment, item in items:
            self._queues.setdefault(environment, deque()).append(item)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def put_first(self, environment: Hashable, item: Item) -> None:
        self._queues = {environment: self._queues.get(environment, deque())} | self._queues
        self._queues[environment].appendleft(item)

    def place(self, free: Mapping[str, int]) -> Iterator[tuple[Item, str]]:
        """Fill the `free` threads of each living worker: with its own, then nobody's, then anybody's."""
        room = dict(free)
        for choice in ("own", "nobody's", "anybody's"):
            for address in room:
                while room[address] > 0 and (environment := self._next(choice, address, room)) is not None:
                    room[address] -= 1
                    self.cached[address].add(environment)
                    item = self._queues[environment].popleft()
                    if not self._queues[environment]:
                        del self._queues[environment]
                    yield item, address

    def _next(self, choice: str, address: str, living: Iterable[str]) -> Hashable | None:
        wanted = [name for name in self.cached[address] if name in self._queues]
        if wanted or choice == "own":
            return next(iter(wanted), None)
        if choice == "nobody's":
            held = set().union(*(self.cached[other] for other in living))
            return next((name for name in self._queues if name not in held), None)
        return max(self._queues, key=lambda name: len(self._queues[name]), default=None)
