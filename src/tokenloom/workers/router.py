"""Sends each request to a data-parallel group, by load and by the prefixes that a group has seen."""

from collections import OrderedDict

from tokenloom.core.protocol import EngineRequest

_STRETCH = 64  # tokens; prefixes are compared in stretches of this length
_REMEMBERED = 1 << 16  # stretches a group
_DECODE_LOAD = 256  # a running request weighs as much as this many prompt tokens


class Router:
    """Its memory of prefixes is only a hint, so a cheap hash will do: the groups' own caches decide what is reused."""

    def __init__(self, groups: int) -> None:
        self._seen: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(groups)]
        self._loads = [0] * groups
        self._placed: dict[str, tuple[int, int]] = {}  # a request's group, and its prompt tokens still to compute

    def place(self, request: EngineRequest) -> int:
        if len(self._loads) == 1:
            return 0
        prompt = request.prompt_token_ids
        keys = [hash((request.cache_salt, request.adapter))]
        for end in range(_STRETCH, len(prompt) + 1, _STRETCH):
            keys.append(hash((keys[-1], *prompt[end - _STRETCH : end])))
        del keys[0]
        new = [len(prompt) - _STRETCH * sum(key in seen for key in keys) for seen in self._seen]
        group = min(range(len(new)), key=lambda group: self._loads[group] + new[group])
        seen = self._seen[group]
        for key in reversed(keys):
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > _REMEMBERED:
            seen.popitem(last=False)
        self._placed[request.id] = group, new[group]
        self._loads[group] += new[group] + _DECODE_LOAD
        return group

    def note_progress(self, request_id: str, ended: bool) -> None:
        if request_id in self._placed:
            group, prompt_tokens = self._placed.pop(request_id)
            self._loads[group] -= prompt_tokens + _DECODE_LOAD * ended
            if not ended:
                self._placed[request_id] = group, 0
