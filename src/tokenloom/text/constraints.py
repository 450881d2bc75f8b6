"""Makes the constraints for structured output, and for required, named and strict tool calls.

A client controls the grammar, and llguidance can crash or take minutes on one. So each is written and tried in a
sandbox, once, and the engine sees only those that passed.
"""

import collections
import hashlib
import threading
from concurrent.futures import Future

import msgspec
from msgspec.structs import replace

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.protocol import Constraint, Vocabulary
from tokenloom.core.sampling_params import StructuredOutputsParams
from tokenloom.text.conversation import Tool
from tokenloom.text.parser import ReplySyntax
from tokenloom.text.sandbox import OverBudgetError, Sandbox
from tokenloom.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 2**20
_CACHED_GRAMMARS = 256
_CACHED_BYTES = 32 * 2**20


class GrammarRequest(msgspec.Struct, frozen=True):
    """All that a grammar depends on."""

    answer: StructuredOutputsParams | None
    syntax: ReplySyntax | None
    require_call: bool
    only_strict: bool = False  # the tools that are not strict take any arguments

    def enforces(self, tool: Tool) -> bool:
        return bool(tool.strict) or (self.require_call and not self.only_strict)

    @property
    def subject(self) -> str:
        """What the user sent."""
        if self.answer is None:
            return "the tools' schemas"
        names = {"regex": "the regex", "choice": "the list of choices", "grammar": "the grammar"}
        return next((name for key, name in names.items() if getattr(self.answer, key) is not None), "the schema")

    @property
    def field(self) -> str | None:
        return "tools" if self.answer is None else None

    def too_complex(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"It would take too much time or memory to enforce {self.subject}. "
            "Use fewer fields, alternatives or repetitions, or nest them less deeply.",
            self.field,
        )


class GrammarCompiler:
    """Makes constraints for one model, and keeps the latest. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: list[int], vocab_size: int) -> None:
        self.vocabulary = Vocabulary(tokenizer.to_json(), eos_token_ids)
        self._sandbox = Sandbox(
            "tokenloom.text.grammar_check:GrammarCheck", self.vocabulary, vocab_size, tokenizer.added_ids
        )
        self._lock = threading.Lock()
        self._cache: collections.OrderedDict[bytes, Future[Constraint | InvalidRequestError]]
        self._cache = collections.OrderedDict()
        self._sizes: dict[bytes, int] = {}

    def load(self) -> None:
        """Index the vocabulary now, so that the first grammar does not wait for it."""
        self._sandbox.start()

    def close(self) -> None:
        self._sandbox.close()

    def compile(
        self, answer: StructuredOutputsParams | None, syntax: ReplySyntax | None, require_call: bool = False
    ) -> Constraint:
        """The constraint for a reply. Equal requests get the same object, or the same refusal."""
        request = GrammarRequest(answer, syntax, require_call)
        if syntax is not None:
            tools = [Tool(t.name, None, t.parameters if request.enforces(t) else None, t.strict) for t in syntax.tools]
            request = replace(request, syntax=replace(syntax, tools=tools))
        key = self._key(request)
        with self._lock:
            is_new = key not in self._cache
            future = self._cache.setdefault(key, Future())
            self._cache.move_to_end(key)
        if is_new:
            self._fill(key, future, request)
        if isinstance(result := future.result(), InvalidRequestError):
            raise InvalidRequestError(str(result), result.param)
        return result

    def _key(self, request: GrammarRequest) -> bytes:
        tools = request.syntax.tools if request.syntax else ()
        try:
            supplied = msgspec.json.encode([request.answer, tools])
            rest = msgspec.json.encode([request.require_call, request.syntax and replace(request.syntax, tools=())])
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"The schema or grammar is not plain JSON: {error}.", request.field) from None
        if len(supplied) > MAX_GRAMMAR_BYTES:
            message = f"The schema or grammar is too large: the limit is {MAX_GRAMMAR_BYTES} bytes."
            raise InvalidRequestError(message, request.field)
        return hashlib.sha256(supplied + rest).digest()

    def _fill(self, key: bytes, future: Future[Constraint | InvalidRequestError], request: GrammarRequest) -> None:
        try:
            result = self._check(request)
        except BaseException as error:  # it says nothing about the grammar, so it is not kept
            with self._lock:
                self._cache.pop(key, None)
            future.set_exception(error)
            raise
        future.set_result(result)
        with self._lock:
            if key in self._cache:
                self._sizes[key] = len(result.grammar) if isinstance(result, Constraint) else 0
            while len(self._cache) > _CACHED_GRAMMARS or sum(self._sizes.values()) > _CACHED_BYTES:
                self._sizes.pop(self._cache.popitem(last=False)[0], None)

    def _check(self, request: GrammarRequest) -> Constraint | InvalidRequestError:
        try:
            constraint: Constraint = self._sandbox.call(request)
            return constraint
        except OverBudgetError:
            refusal = request.too_complex()
        except InvalidRequestError as error:
            refusal = InvalidRequestError(str(error), error.param)  # without the frames, which hold the request
        tools = request.syntax.tools if request.syntax else ()
        if any(request.enforces(tool) and not tool.strict for tool in tools):  # such a tool never fails a request
            return self._check(replace(request, only_strict=True))
        return refusal
