"""Reads one tool call in any format: first as far as its name, then its arguments."""

import json
import re
from collections.abc import Iterable

from tokenloom.text.argument_types import ArgumentTypes
from tokenloom.text.conversation import Tool
from tokenloom.text.formats import CallSyntax, words
from tokenloom.text.json_reader import JsonReader, mended_json
from tokenloom.text.scanner import Reader, Scanner, UnreadableError
from tokenloom.text.tagged_arguments import TaggedReader

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_OTHER_KEYS = ("id", "type")
_NAME = re.compile(r"""[^\s<>\[\]{}()"'`]*""")
_MAX_NAME_LENGTH = 256
_FENCE = "```"
_SURPLUS_BRACES = re.compile(r"[\s}]*")


class OfferedTools:
    """The tools that a reply may call, by name."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.types = {tool.name: ArgumentTypes(tool.parameters) for tool in tools}
        folded: dict[str, list[str]] = {}
        for name in self.types:
            folded.setdefault(_folded(name), []).append(name)
        self._by_folded = {key: names[0] for key, names in folded.items() if len(names) == 1}
        # The usual reader of names would stop inside these.
        self.odd_names = sorted((name for name in self.types if not _NAME.fullmatch(name)), key=len, reverse=True)

    def find(self, written: str) -> str | None:
        """The tool that is meant, though its name may have a namespace, a call's number or another case."""
        plain = re.sub(r":\w*$", "", written)
        for name in (written, written.removeprefix("functions."), plain, plain.removeprefix("functions.")):
            if name in self.types:
                return name
        return self._by_folded.get(_folded(plain.removeprefix("functions.")))


def _folded(name: str) -> str:
    return name.strip().casefold().replace("-", "_")


class CallReader:
    """One call. `fragments` grows into its arguments as a JSON object; what cannot be mended is unreadable."""

    def __init__(self, scanner: Scanner, syntax: CallSyntax, tools: OfferedTools, name: str = "") -> None:
        self.name = name
        self.fragments: list[str] = []
        self._in = scanner
        self._syntax = syntax
        self._tools = tools
        self._json = JsonReader(scanner, syntax.notation, [*syntax.closers, _FENCE])
        self._fields: dict[str, str] = {}  # of a call that is one JSON object, besides its name

    def head(self, is_first: bool = True) -> Reader[bool]:
        """Read up to the name. False if this is no call of an offered tool."""
        syntax = self._syntax
        has_opening = yield from self._in.markup(syntax.call_open)
        try:
            if syntax.name_close is not None:
                written = (yield from self._name(syntax.name_close)) if has_opening else ""
            else:  # models also put several objects inside one pair of tags
                written = (yield from self._object_head()) if has_opening or not is_first else ""
        except UnreadableError:
            return False
        is_exact = syntax.trigger or written in self._tools.types  # with no tag to mark it, it may be plain text
        self.name = (is_exact and self._tools.find(written)) or ""
        return bool(self.name)

    def rest(self) -> Reader[None]:
        """Read the arguments and the closing tags."""
        syntax, types = self._syntax, self._tools.types[self.name]
        if syntax.name_close is None:
            keys, is_whole = yield from self._rest_of_object()
        elif syntax.tagged and not (yield from self._in.at_any(["{"])):
            reader = TaggedReader(self._in, syntax, types, self.fragments.append, self._at_next_call)
            keys, is_whole = yield from reader.arguments()
        else:
            keys = yield from self._json_arguments()
            is_whole = bool(keys)
        if not syntax.tagged:
            yield from self._refuse_leftovers()
        if (self._json.guessed_end or not is_whole) and not types.required <= set(keys):
            raise UnreadableError  # its end was guessed, and something is missing
        yield from self._in.markup(_FENCE if syntax.call_close else "")
        for closer in syntax.call_closers:
            while (yield from self._in.markup(closer)):
                pass

    def _name(self, name_close: str) -> Reader[str]:
        syntax = self._syntax
        yield from self._in.space()
        quote = self._in.take(1) if (yield from self._in.peek()) in ('"', "'") else ""
        yield from self._in.exactly(syntax.name_prefix)
        for name in self._tools.odd_names:
            if (yield from self._in.exactly(name)):
                break
        else:
            name = ""
        name += yield from self._in.run(_NAME, _MAX_NAME_LENGTH)
        yield from self._in.exactly(quote)
        if syntax.id_open and (yield from self._in.exactly(syntax.id_open)):
            yield from self._in.run(_NAME, _MAX_NAME_LENGTH)
        has_close = yield from self._in.markup(name_close)
        if has_close and words(name_close):
            return name
        # No tag ends the name, so what follows must show that this is a call.
        starts = [syntax.notation.brackets[0], *([syntax.tagged.key_open] if syntax.tagged else [])]
        return name if (yield from self._in.at_any([*starts, *syntax.call_closers])) else ""

    def _at_next_call(self) -> Reader[bool]:
        return self._in.attempt(CallReader(self._in, self._syntax, self._tools).head(), consume=False)

    def _object_head(self) -> Reader[str]:
        is_marked = bool(self._syntax.trigger)
        if is_marked and (yield from self._in.markup(_FENCE)):
            yield from self._in.exactly("json")
        if not (yield from self._in.markup("{")):
            return ""
        while (key := (yield from self._object_key())) is not None:
            if not is_marked and key not in ("name", "type", "arguments", "parameters"):
                return ""
            value = yield from self._json.whole_value()
            if key == "name":
                return name if isinstance(name := json.loads(value), str) else ""
            self._fields[key] = value
        return ""

    def _object_key(self) -> Reader[str | None]:
        """The next key of the object around a call, or None where that object ends."""
        yield from self._in.markup(",")
        if (yield from self._in.next_character()) in ("}", "") or (
            yield from self._in.at_any([*self._syntax.closers, _FENCE])
        ):
            return None
        key = yield from self._json.key()
        if not (yield from self._in.markup(":")):
            raise UnreadableError
        return str(json.loads(key))

    def _rest_of_object(self) -> Reader[tuple[list[str], bool]]:
        """The arguments' keys, and whether the arguments were there as such and the object was closed."""
        names = self._tools.types[self.name].names

        def holds_arguments(key: str) -> bool:
            return key in _ARGUMENT_KEYS[:2] or (key in _ARGUMENT_KEYS and key not in names)

        keys = None
        if early := next(filter(holds_arguments, self._fields), None):
            keys = self._pass_on_whole(self._fields.pop(early))
        while (
            not (keys is not None and (yield from self._in.at_any([self._next_object])))
            and (key := (yield from self._object_key())) is not None
        ):
            if keys is None and holds_arguments(key):
                keys = yield from self._json_value()
            else:
                self._fields[key] = yield from self._json.whole_value()
        is_closed = yield from self._in.markup("}")
        loose = {key: value for key, value in self._fields.items() if key in names or key not in _OTHER_KEYS}
        if keys is not None:
            if loose.keys() - {*_OTHER_KEYS, *keys} & names:  # a brace came too early
                raise UnreadableError
            return keys, is_closed
        if not (is_closed and loose.keys() <= names):
            raise UnreadableError
        flat = ", ".join(f"{json.dumps(key)}: {value}" for key, value in loose.items())
        return self._pass_on_whole(f"{{{flat}}}"), False

    @property
    def _next_object(self) -> str:
        return self._syntax.separator + " {"

    def _json_arguments(self) -> Reader[list[str]]:
        if (yield from self._in.markup(_FENCE + "json")):
            yield from self._in.space()
        if (yield from self._in.at_any(self._syntax.closers)) or not (
            (yield from self._in.next_character()) or self._in.is_cut
        ):
            return self._pass_on_whole("{}")
        return (yield from self._json_value())

    def _json_value(self) -> Reader[list[str]]:
        if (yield from self._in.next_character()) == self._syntax.notation.brackets[0]:
            return (yield from self._json.arguments(self.fragments.append))
        return self._pass_on_whole((yield from self._json.whole_value()))

    def _pass_on_whole(self, text: str) -> list[str]:
        """Pass on arguments that have been read. Some models quote their JSON once more, or write null for none."""
        value = json.loads(text)
        if value is None or isinstance(value, str):
            text = mended_json(value or "{}") or "null"
            value = json.loads(text)
        if not isinstance(value, dict):
            raise UnreadableError
        self.fragments.append(text)
        return list(value)

    def _refuse_leftovers(self) -> Reader[None]:
        """Skip surplus braces. If more of the arguments follows, a quote or a brace ended them too early."""
        yield from self._in.run(_SURPLUS_BRACES)
        if (yield from self._in.at_any(['"', ', "'])):
            raise UnreadableError
