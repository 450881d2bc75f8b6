"""Builds a grammar in llguidance's form of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from tokenloom.text.formats import to_json

ANY_TEXT = "/(?s:.*)/"
_PARAMETER_BITS = 64  # of a rule's parameter, in which each bit notes that one member has come


class Lark:
    """A grammar's rules. Methods return a symbol or an expression, to use in further rules."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` are those of the markup that llguidance matches only by id, never as text."""
        self.control_tokens = control_tokens
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str, bool], str] = {}
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines]).replace("\x7f", "\\u007f")  # JSON allows it, Lark not

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, attributes: str = "", terminal: bool = False) -> str:
        key = body, attributes, terminal
        if key not in self._names:
            self._names[key] = name = self.new_name("T" if terminal else "r")
            self.define(name + attributes, body)
        return self._names[key]

    def one_of(self, texts: Iterable[str]) -> str:
        """One of some fixed texts. As a terminal, thousands cost the parser no more than one."""
        return self.rule(" | ".join(map(to_json, texts)), terminal=True)

    def literal(self, markup: str) -> str:
        """Markup as symbols. Line breaks are optional, since versions of one family differ in them."""
        symbols = []
        for index, piece in enumerate(self._control.split(markup)):
            if index % 2:
                symbols.append(f"<[{self.control_tokens[piece]}]>")
            else:
                symbols += ['"\\n"?' if text == "\n" else to_json(text) for text in re.split("(\n)", piece) if text]
        return " ".join(symbols)

    def text_until(self, closer: str, text: str = ANY_TEXT, may_be_spelled: bool = False) -> str:
        """Text, then this markup. `may_be_spelled`: plain tokens that spell a control token count as well."""
        first, *rest = self._control.split(closer)
        if rest:
            before = self.rule(f"{text} {json.dumps(first)}", terminal=True) if first else text
            by_id = f"{before} {self.literal(''.join(rest))}"
            if not may_be_spelled:
                return by_id
        spelled = self.rule(f"{text} {to_json(closer)}", "[lazy]")
        return f"({by_id} | {spelled})" if rest else spelled

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], repeatable: Sequence[str], separator: str, least: int
    ) -> str:
        """Members in any order: each required one once, each optional one at most once, and `least` (0 or 1) in all.

        Of more than 64, the later optional ones may repeat, and so many required ones keep their order.
        """
        if len(required) > _PARAMETER_BITS:
            free = self.rule(" | ".join([*optional, *repeatable])) if optional or repeatable else ""
            before, after = (f"({free} {separator})*", f"({separator} {free})*") if free else ("", "")
            return self.rule(f" {separator} ".join(f"{before} {member}" for member in required) + f" {after}")
        members = [*required, *optional]
        tracked, untracked = members[:_PARAMETER_BITS], [*members[_PARAMETER_BITS:], *repeatable]
        if not tracked:
            if not untracked:
                return ""
            member = self.rule(" | ".join(untracked))
            return f"({member} ({separator} {member})*){'' if least else '?'}"
        more, rest = self.new_name(), self.new_name()
        choices = [f"{member} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(tracked)]
        if untracked:
            choices.append(f"{self.rule(' | '.join(untracked))} {rest}::_")
        self.define(f"{more}::_", " | ".join(choices))
        may_end = f" %if is_ones([0:{len(required)}])" if required else ""
        may_go_on = "" if untracked else f" %if not(is_ones([0:{len(tracked)}]))"
        self.define(f"{rest}::_", f'""{may_end} | {separator} {more}::_{may_go_on}')
        start = self.rule(f"{more}::0x0")
        return start if required or least else f"{start}?"
