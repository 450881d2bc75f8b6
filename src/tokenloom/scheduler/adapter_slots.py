"""Which LoRA adapters are on the device."""

from collections import Counter

_PATIENCE = 256  # steps for which other adapters' requests may overtake one that finds no slot


class AdapterSlots:
    """An adapter keeps its slot while a request runs with it, and after that until another needs the slot."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._slots: dict[str, int] = {}  # the least recently taken first
        self._users: Counter[str] = Counter()
        self._wanted_since: int | None = None

    def may_run(self, adapter: str, step: int) -> bool:
        """Once a request has waited long, the running adapters get no new requests, so that a slot comes free."""
        if not adapter or len(self._users) < self._count:
            return True
        if adapter in self._users:
            return self._wanted_since is None or step - self._wanted_since < _PATIENCE
        if self._wanted_since is None:
            self._wanted_since = step
        return False

    def take(self, adapter: str) -> int:
        """Its slot; that of the base model is 0."""
        if not adapter:
            return 0
        if adapter in self._slots:
            slot = self._slots.pop(adapter)
        elif len(self._slots) < self._count:
            slot = len(self._slots) + 1
        else:
            slot = self._slots.pop(next(idle for idle in self._slots if idle not in self._users))
        self._slots[adapter] = slot
        self._users[adapter] += 1
        return slot

    def release(self, adapter: str) -> None:
        if adapter:
            self._users[adapter] -= 1
            if not self._users[adapter]:
                del self._users[adapter]
                self._wanted_since = None
