"""The text front end: turns prompts and conversations into the token ids that the engine gets."""

import functools
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from tokenloom.core.errors import ContextLengthError, InvalidRequestError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.loading import hub
from tokenloom.text.conversation import Chat
from tokenloom.text.formats import Formats, check_format_names, detect_formats
from tokenloom.text.parser import ReplySyntax
from tokenloom.text.template import ChatTemplate, model_templates, read_template_option
from tokenloom.text.tokenizer import Tokenizer, has_tokenizer

_SLICE_CHARACTERS = 2**18


class Encoded(msgspec.Struct, frozen=True):
    """A prompt, ready for the engine."""

    token_ids: Sequence[int]
    syntax: ReplySyntax | None = None  # what a reply to a chat may hold
    resume_points: tuple[int, ...] = ()


class ReasoningMarkers(msgspec.Struct, frozen=True):
    """The token ids that open and close a reply's reasoning, for a thinking budget."""

    open_ids: list[int]
    close_ids: list[int]
    is_open: bool  # the prompt has opened the reasoning


class Frontend:
    """A model's tokeniser and chat templates. Each loads on first use, and may then be shared between threads."""

    def __init__(self, options: EngineOptions) -> None:
        check_format_names(options.tool_call_parser, options.reasoning_parser)
        self._options = options
        self._own_template = options.chat_template and read_template_option(options.chat_template)

    def load(self) -> None:
        """Load the tokeniser and the templates now, so that the first request does not wait for them."""
        if self.tokenizer is not None:
            _ = self._templates

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        options = self._options
        if options.skip_tokenizer_init:
            return None
        name = options.tokenizer or options.model
        revision = options.revision if name == options.model else None  # a commit belongs to one repository
        folder = hub.locate(name, revision, presets=options.load_format == "dummy")
        if has_tokenizer(folder):
            return Tokenizer(folder)
        if options.tokenizer:
            raise ModelError(f"{options.tokenizer} has no tokenizer.json.")
        return None

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(
                "This model runs without a tokeniser, so it takes token ids and no text. "
                "Name a tokeniser with --tokenizer."
            )
        return self.tokenizer

    @functools.cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        tokenizer, options = self.require_tokenizer(), self._options
        sources = {"default": self._own_template} if self._own_template else model_templates(tokenizer)
        parsers = options.tool_call_parser, options.reasoning_parser
        return {
            name: ChatTemplate(source, tokenizer, detect_formats(source, tokenizer.added_ids, *parsers))
            for name, source in sources.items()
            if name in ("default", "tool_use")
        }

    def encode_chat(self, chat: Chat, max_tokens: int, find_resume_points: bool = False) -> Encoded:
        template = (chat.tools and self._templates.get("tool_use")) or self._templates.get("default")
        if template is None:
            raise InvalidRequestError(
                "This model has no chat template. Give one with --chat-template, or send a plain prompt.", "messages"
            )
        rendered = template.render(chat, find_resume_points)
        state = _reasoning_state(chat, rendered.text, template.formats)
        syntax = ReplySyntax(template.formats, state, chat.callable_tools, chat.parallel_tool_calls)
        if not rendered.resume_offsets:
            return Encoded(self.encode(rendered.text, max_tokens, add_special_tokens=False), syntax)
        self._refuse_huge(rendered.text, max_tokens)
        token_ids, points = self.require_tokenizer().encode_with_points(rendered.text, rendered.resume_offsets)
        return Encoded(token_ids, syntax, tuple(sorted(set(points) - {0})))

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool) -> list[int]:
        self._refuse_huge(text, max_tokens)
        return self.require_tokenizer().encode(text, add_special_tokens=add_special_tokens)

    def _refuse_huge(self, text: str, max_tokens: int) -> None:
        """Refuse a text that is far too long from its first slices, since tokenising all could take gigabytes."""
        tokenizer = self.require_tokenizer()
        if len(text) > max(4 * _SLICE_CHARACTERS, 8 * max_tokens):
            count = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                end = min(len(text), start + _SLICE_CHARACTERS)
                count += len(tokenizer.encode(text[start:end], add_special_tokens=False))
                if count > 2 * max_tokens:
                    raise ContextLengthError(count * len(text) // end, max_tokens)

    def bad_word_ids(self, words: Iterable[str]) -> list[list[int]]:
        """The token sequences that `bad_words` bans, as in vLLM.

        A word is banned as it starts a text, and also after a space if the space only changes its first token.
        """
        tokenizer = self.require_tokenizer()
        sequences = []
        for word in dict.fromkeys(word.lstrip() for word in words):
            bare, spaced = (tokenizer.encode(text, add_special_tokens=False) for text in (word, " " + word))
            if not bare:
                raise InvalidRequestError("Each of bad_words must hold more than whitespace.", "bad_words")
            sequences.append(bare)
            if len(spaced) == len(bare) and spaced[0] != bare[0]:
                sequences.append(spaced)
        return sequences

    def reasoning_markers(self, syntax: ReplySyntax | None) -> ReasoningMarkers | None:
        """The markers of the reasoning that a reply may hold; None if it can hold none."""
        if syntax is None or (tags := syntax.formats.reasoning) is None or syntax.reasoning == "over":
            return None
        tokenizer = self.require_tokenizer()
        open_ids, close_ids = (tokenizer.encode_continuation(text) for text in (tags.open, tags.close))
        return ReasoningMarkers(open_ids, close_ids, is_open=syntax.reasoning == "open")

    def end_of_turn_ids(self, syntax: ReplySyntax) -> list[int]:
        """The ids that end a chat turn besides the config's EOS ids, which often lack the tokeniser's own."""
        tokenizer = self.require_tokenizer()
        texts = [tokenizer.named_tokens.get("eos_token"), "<|call|>" if syntax.formats.is_harmony else None]
        return [tokenizer.added_ids[text] for text in texts if text and text in tokenizer.added_ids]


def _reasoning_state(chat: Chat, prompt: str, formats: Formats) -> Literal["open", "possible", "over"]:
    """Whether the prompt has opened the reasoning block, has closed it, or leaves that to the model."""
    tags = formats.reasoning
    if tags is None:
        return "possible"
    if chat.continue_final_message:
        begun = chat.messages[-1].content
        return "open" if begun.rfind(tags.open) > begun.rfind(tags.close) else "over"
    ending = prompt[-64:].rstrip()
    if ending.endswith(tags.open):
        return "open"
    return "over" if ending.endswith(tags.close) and not formats.is_harmony else "possible"
