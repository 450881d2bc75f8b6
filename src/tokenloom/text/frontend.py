"""The text front end: turns prompts and conversations into the token ids that the engine gets."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec

from tokenloom.core.errors import ContextLengthError, InvalidRequestError, ModelError
from tokenloom.core.options import EngineOptions
from tokenloom.core.pictures import Picture
from tokenloom.loading import hub
from tokenloom.text.conversation import Chat
from tokenloom.text.formats import Formats, check_format_names, detect_formats
from tokenloom.text.jinja import run_template
from tokenloom.text.media_parts import MediaPart, PictureTokens
from tokenloom.text.parser import ReasoningState, ReplySyntax
from tokenloom.text.response_template import with_response_template
from tokenloom.text.sandbox import OverBudgetError
from tokenloom.text.template import ChatTemplate, model_templates, read_template_option
from tokenloom.text.tokenizer import Tokenizer, has_tokenizer

_SLICE_CHARACTERS = 2**18


class Encoded(msgspec.Struct, frozen=True):
    """A prompt, ready for the engine."""

    token_ids: Sequence[int]
    syntax: ReplySyntax | None = None  # what a reply to a chat may hold
    resume_points: tuple[int, ...] = ()
    picture_parts: Sequence[MediaPart] = ()  # a chat's pictures, while each is still one token
    pictures: tuple[Picture, ...] = ()


class ReasoningMarkers(msgspec.Struct, frozen=True):
    """The token ids that open and close a reply's reasoning, for a thinking budget."""

    open_ids: list[int]
    close_ids: list[int]
    is_open: bool  # the prompt has opened the reasoning


class Frontend:
    """A model's tokeniser and chat templates. Each loads on first use, and may then be shared between threads."""

    def __init__(self, options: EngineOptions) -> None:
        check_format_names(options.tool_call_parser, options.reasoning_parser)
        self.options = options
        self._own_template = options.chat_template and read_template_option(options.chat_template)
        self._with_pictures = functools.cache(ChatTemplate.with_pictures)

    def load(self) -> None:
        """Load the tokeniser and the templates now, so that the first request does not wait for them."""
        if self.tokenizer is not None:
            _ = self._templates

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        options = self.options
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
    def _sources(self) -> dict[str, str]:
        sources = {"default": self._own_template} if self._own_template else model_templates(self.require_tokenizer())
        return {name: source for name, source in sources.items() if name in ("default", "tool_use")}

    @functools.cached_property
    def _formats(self) -> dict[str, Formats]:
        return {name: self._detect_formats(source) for name, source in self._sources.items()}

    def _detect_formats(self, source: str) -> Formats:
        options, tokenizer = self.options, self.require_tokenizer()
        formats = detect_formats(source, tokenizer.added_ids, options.tool_call_parser, options.reasoning_parser)
        if not tokenizer.config.get("response_template") or self._own_template:
            return formats
        declared = with_response_template(formats, tokenizer.config["response_template"])
        return Formats(
            (formats if options.tool_call_parser else declared).calls,
            (formats if options.reasoning_parser else declared).reasoning,
        )

    @functools.cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        tokenizer = self.require_tokenizer()
        return {name: ChatTemplate(source, tokenizer, self._formats[name]) for name, source in self._sources.items()}

    def encode_chat(
        self, chat: Chat, max_tokens: int, find_resume_points: bool = False, picture_tokens: PictureTokens | None = None
    ) -> Encoded:
        template = (chat.tools and self._templates.get("tool_use")) or self._templates.get("default")
        if template is None:
            raise InvalidRequestError(
                "This model has no chat template. Give one with --chat-template, or send a plain prompt.", "messages"
            )
        if picture_tokens is not None:
            template = self._with_pictures(template, picture_tokens)
        rendered = template.render(chat, find_resume_points)
        state, prefill = _start_of_reply(chat, rendered.text, template.formats)
        syntax = ReplySyntax(template.formats, state, chat.callable_tools, chat.parallel_tool_calls, prefill)
        if not rendered.resume_offsets:
            token_ids = self.encode(rendered.text, max_tokens, add_special_tokens=False)
            return Encoded(token_ids, syntax, picture_parts=rendered.pictures)
        self._refuse_huge(rendered.text, max_tokens)
        token_ids, points = self.require_tokenizer().encode_with_points(rendered.text, rendered.resume_offsets)
        return Encoded(token_ids, syntax, tuple(sorted(set(points) - {0})), rendered.pictures)

    def render_pair(self, query: str, document: str) -> tuple[str, bool]:
        """A reranker's prompt, and whether a template wrote it. Without one for such pairs, the texts are joined."""
        source = self._sources.get("default", "")
        if not (re.search("""["']query["']""", source) and re.search("""["']document["']""", source)):
            return query + document, False
        messages = [{"role": "query", "content": query}, {"role": "document", "content": document}]
        for message in messages:
            message["content"] = self._escape_added_tokens(message["content"])
        try:
            return run_template(source, messages, dict(self.require_tokenizer().named_tokens)), True
        except OverBudgetError:
            raise InvalidRequestError("The model's template takes too much time or memory for this pair.") from None

    @functools.cached_property
    def _escape_added_tokens(self) -> Callable[[str], str]:
        tokenizer = self.require_tokenizer()
        return tokenizer.escaper(text for text, id_ in tokenizer.added_ids.items() if id_ in tokenizer.special_ids)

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
        """The token sequences that `bad_words` bans: each word as it starts a text, and as it follows a space."""
        tokenizer = self.require_tokenizer()
        sequences = []
        for word in dict.fromkeys(word.lstrip() for word in words):
            if not word:
                raise InvalidRequestError("Each of bad_words must hold more than whitespace.", "bad_words")
            bare, spaced = tokenizer.encode_continuation(word), tokenizer.encode_continuation(" " + word)
            sequences += [bare] if spaced[-len(bare) :] == bare else [bare, spaced]
        return sequences

    def reasoning_markers(
        self, syntax: ReplySyntax | None, prompt_token_ids: Sequence[int] = ()
    ) -> ReasoningMarkers | None:
        """The markers of the reasoning that a reply may hold; None if it can hold none.

        Without a syntax the prompt is a plain one, which its author may have templated.
        """
        tokenizer = self.require_tokenizer()
        formats = syntax.formats if syntax else self._formats.get("default") or self._detect_formats("")
        if (tags := formats.reasoning) is None or (syntax is not None and syntax.reasoning == "over"):
            return None
        if syntax is not None:
            is_open = syntax.reasoning == "open"
        else:
            text = b"".join(map(tokenizer.token_bytes, prompt_token_ids))
            is_open = text.rfind(tags.open.encode()) > text.rfind(tags.close.encode())
        open_ids, close_ids = map(tokenizer.encode_continuation, (tags.open, tags.close))
        return ReasoningMarkers(open_ids, close_ids, is_open)

    @functools.cached_property
    def end_of_turn_ids(self) -> list[int]:
        """The ids that end a chat turn besides the config's EOS ids, which often lack the tokeniser's own."""
        tokenizer = self.require_tokenizer()
        ends = [formats.calls[0].end_token for formats in self._formats.values()]
        texts = dict.fromkeys([tokenizer.named_tokens.get("eos_token", ""), *ends])
        return [tokenizer.added_ids[text] for text in texts if text in tokenizer.added_ids]


def _start_of_reply(chat: Chat, prompt: str, formats: Formats) -> tuple[ReasoningState, str | None]:
    """Where the prompt leaves the reply: the state of its reasoning, and of a continued message the answer so far."""
    tags = formats.reasoning
    ending = prompt.rstrip()
    if not chat.continue_final_message:
        if tags is not None and ending.endswith(tags.open):
            return "open", None
        is_over = tags is not None and not formats.has_headers and ending.endswith(tags.answer_open or tags.close)
        return "over" if is_over else "possible", None
    begun = chat.messages[-1].content.strip()
    answer = begun and begun + prompt[len(ending) :]  # templates differ in whether they keep whitespace at the end
    if tags is None or tags.answer_open:
        return "over", answer
    if tags.close in begun:
        return "over", answer.rpartition(tags.close)[2].lstrip()
    if begun.startswith(tags.open) or ending.removesuffix(begun).rstrip().endswith(tags.open):
        return "open", ""
    return ("over", answer) if begun or ending.endswith(tags.close) else ("possible", "")
