import base64
import json
import random

import pytest
import tiktoken
import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from tests.text.test_template import TOOL, USER, call, result, text, turn
from tests.text.toy_model import write_toy_model
from tokenloom.core.errors import ModelError
from tokenloom.core.options import engine_options
from tokenloom.loading import hub
from tokenloom.text.frontend import Frontend
from tokenloom.text.tokenizer import Tokenizer


def write_sentencepiece(folder):
    pieces = ["<unk>", "▁", *"abxy<>|", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("write", [write_sentencepiece, write_toy_model])
def test_added_tokens_give_the_ids_and_the_text_that_transformers_gives(tmp_path, write):
    backend = tokenizers.Tokenizer.from_file(str(write(tmp_path) / "tokenizer.json"))
    spaces = "▁▁" if write is write_sentencepiece else "ĠĠ"
    backend.add_tokens([AddedToken(spaces, normalized=False), AddedToken("ab", single_word=True), "xy", "<b>"])
    backend.add_special_tokens([AddedToken("<|a|>", normalized=True, special=True), AddedToken("<|x|>", rstrip=True)])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"extra_special_tokens": ["<b>", "y"]}))
    tokenizer, reference = Tokenizer(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    rng, escape = random.Random(0), tokenizer.escaper(["<|a|>", "<|x|>"])
    for _ in range(200):
        sample = "".join(rng.choices([spaces, " ", "a", "ab", "xy", "<b>", "<|a|>", "<|x|>"], k=6))
        ids = tokenizer.encode(sample, add_special_tokens=False)
        assert ids == reference.encode(sample, add_special_tokens=False)
        shown = b"".join(tokenizer.token_bytes(id_) for id_ in ids if id_ not in tokenizer.special_ids)
        if "<|a|>" not in sample:  # the library fails to skip a special token that the normaliser has changed
            assert shown.decode() == reference.decode(ids, skip_special_tokens=True), sample
        escaped = tokenizer.encode(escape(sample), add_special_tokens=False)
        assert not {tokenizer.added_ids["<|a|>"], tokenizer.added_ids["<|x|>"]} & set(escaped)
        assert tokenizer.decode(escaped).count("<|") == sample.count("<|") and "q" not in tokenizer.decode(escaped)


_RANKS = [*(bytes([byte]) for byte in range(256)), b"th", b"he", b"the", b" the", b"er", b"unused"]
_PATTERN = r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]"


def write_tekken(folder, version, **more):
    config = {"pattern": _PATTERN, "default_vocab_size": 291, "default_num_special_tokens": 30, "version": version}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(_RANKS)]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab, **more}))
    (folder / "config.json").write_text("{}")
    return Frontend(engine_options(folder))


def test_tekken_gives_the_ids_that_tiktoken_gives_after_the_special_ones(tmp_path):
    tokenizer, rng = write_tekken(tmp_path, "v3").tokenizer, random.Random(0)
    ranks = {token: rank for rank, token in enumerate(_RANKS[:-1])}
    reference = tiktoken.Encoding("tekken", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens={})
    for _ in range(100):
        sample = "".join(rng.choices(["the", " ", "h", "er", "12", "é😀", "unused"], k=8))
        assert tokenizer.encode(sample) == [1, *(rank + 30 for rank in reference.encode(sample))]


def test_tekken_brings_the_chat_template_of_its_version(tmp_path):
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"]
    special = [{"rank": rank, "token_str": name} for rank, name in enumerate(names)]
    frontend = write_tekken(tmp_path, "v13", special_tokens=special)
    prompt = text(frontend, {"role": "system", "content": "S"}, USER, turn(call({"a": 1})), result("Sun"), tools=[TOOL])
    assert prompt == (
        f"<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][AVAILABLE_TOOLS]{json.dumps([TOOL])}[/AVAILABLE_TOOLS]"
        '[INST]Weather?[/INST][TOOL_CALLS]weather[ARGS]{"a": 1}</s>[TOOL_RESULTS]Sun[/TOOL_RESULTS]'
    )


def test_a_broken_tekken_file_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"tekken\.json lacks the field"):
        write_tekken(tmp_path, "v3", config={}).load()


def test_the_models_revision_is_not_asked_of_another_repositorys_tokeniser(toy_folder, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "locate", lambda name, revision, **_: asked.append((name, revision)) or toy_folder)
    for tokenizer in (None, "other/words"):
        assert Frontend(engine_options("some/model", revision="abc", tokenizer=tokenizer)).tokenizer
    assert asked == [("some/model", "abc"), ("other/words", None)]
