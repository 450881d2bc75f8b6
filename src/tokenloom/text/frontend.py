"""A model's text side: everything between what a user asks and the ids and grammar that the engine gets."""

import functools
from typing import Literal

from tokenloom.core.errors import ContextLengthError, InvalidRequestError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.models import hub
from tokenloom.text.conversation import Chat
from tokenloom.text.formats import check_format_names, detect_formats
from tokenloom.text.parser import ReplySyntax
from tokenloom.text.template import ChatTemplate, model_templates, read_template_option
from tokenloom.text.tokenizer import Tokenizer, has_tokenizer

_SLICE_CHARACTERS = 2**18


class Frontend:
    """Making one only checks the options. Each part loads on first use, and may then be shared between threads."""

    def __init__(self, options: EngineOptions) -> None:
        check_format_names(options.tool_call_parser, options.reasoning_parser)
        self._options = options
        self._own_template = options.chat_template and read_template_option(options.chat_template)

    def load(self) -> None:
        """Load now what the first chat would wait for."""
        if self.tokenizer is not None:
            _ = self._templates

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        options = self._options
        if options.skip_tokenizer_init:
            return None
        folder = hub.locate(
            options.tokenizer or options.model, options.revision, presets=options.load_format == "dummy"
        )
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

    def render(self, chat: Chat) -> tuple[str, ReplySyntax]:
        """The prompt's text, and what a reply to it may hold."""
        template = (chat.tools and self._templates.get("tool_use")) or self._templates.get("default")
        if template is None:
            raise InvalidRequestError(
                "This model has no chat template. Give one with --chat-template, or send a plain prompt.", "messages"
            )
        text = template.render(chat)
        state: Literal["open", "possible", "over"] = "possible"
        if tags := template.formats.reasoning:
            begun = chat.messages[-1].content if chat.continue_final_message else text[-64:].rstrip()
            if chat.continue_final_message:
                state = "open" if begun.rfind(tags.open) > begun.rfind(tags.close) else "over"
            elif begun.endswith(tags.open):
                state = "open"
            elif begun.endswith(tags.close) and not template.formats.is_harmony:
                state = "over"
        return text, ReplySyntax(template.formats, state, chat.callable_tools, chat.parallel_tool_calls)

    def encode(self, text: str, max_tokens: int, add_special_tokens: bool) -> list[int]:
        """A text many times too long is refused from its first slices: all of it could take seconds and gigabytes."""
        tokenizer = self.require_tokenizer()
        if len(text) > max(4 * _SLICE_CHARACTERS, 8 * max_tokens):
            count = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                end = min(len(text), start + _SLICE_CHARACTERS)
                count += len(tokenizer.encode(text[start:end], add_special_tokens=False))
                if count > 2 * max_tokens:
                    raise ContextLengthError(count * len(text) // end, max_tokens)
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def end_of_turn_ids(self, syntax: ReplySyntax) -> list[int]:
        """A chat also ends at the tokeniser's own end token, which some generation configs forget."""
        tokenizer = self.require_tokenizer()
        texts = [tokenizer.named_tokens.get("eos_token"), "<|call|>" if syntax.formats.is_harmony else None]
        return [tokenizer.added_ids[text] for text in texts if text and text in tokenizer.added_ids]
