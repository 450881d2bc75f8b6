"""A model's text side: everything between a user's prompt and the engine's requests."""

import json
from collections.abc import Sequence
from typing import Any

from tokenloom.core.errors import InvalidRequestError
from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import Constraint, EngineInfo, Vocabulary
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.models import hub
from tokenloom.text.tokenizer import Tokenizer, has_tokenizer


class Frontend:
    def __init__(self, options: EngineOptions) -> None:
        self.tokenizer: Tokenizer | None = None
        if not options.skip_tokenizer_init:
            folder = hub.locate(
                options.tokenizer or options.model, options.revision, presets=options.load_format == "dummy"
            )
            if has_tokenizer(folder):
                self.tokenizer = Tokenizer(folder)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError("This model runs without a tokeniser, so it takes token ids and no text.")
        return self.tokenizer

    def encode_chat(self, messages: Sequence[Any], **kwargs: Any) -> list[int]:
        from transformers.utils.chat_template_utils import render_jinja_template

        tokenizer = self.require_tokenizer()
        [text], _ = render_jinja_template(
            [messages], chat_template=tokenizer.config["chat_template"], **tokenizer.named_tokens, **kwargs
        )
        return tokenizer.encode(text, add_special_tokens=False)

    def vocabulary(self, info: EngineInfo) -> Vocabulary:
        return Vocabulary(self.require_tokenizer().to_json(), info.eos_token_ids)

    def constraint(self, params: SamplingParams) -> Constraint | None:
        from tokenloom.text.constraints import answer_grammar

        if params.structured_outputs is None:
            return None
        return Constraint(json.dumps({"grammars": [answer_grammar(params.structured_outputs)]}))
