import base64
import json
import random

import pytest
import tiktoken

from tests.text.toy_model import write_toy_model
from tokenloom import LLM, SamplingParams, StructuredOutputsParams
from tokenloom.core.errors import ModelError
from tokenloom.text.tokenizer import Tokenizer

# As the checkpoints' tokenization_kimi.py states it.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = ["the", "The", "HTTPGet", "'s", "'LL", "天气", "々", "かな", "한글", "e\u0301", "ǅ", "1234", "½", "😀", "aaa"]
GAPS = ["", "", " ", "  ", "\n", "\r\n", "\t", "\u3000", "\xa0", "\x1c", "\x85", "。", "!?", "<|im_end|>", "<think>"]
BASE = 2000
NAMED = {BASE: "[BOS]", BASE + 1: "[EOS]", BASE + 2: "<|im_end|>", BASE + 22: "<think>", BASE + 255: "[PAD]"}
TEMPLATE = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def random_text(rng):
    return "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(rng.randrange(1, 12)))


@pytest.fixture(scope="module")
def ranks():
    """Random runs of bytes: some span the pattern's cuts, some have several splits, and some have none."""
    rng = random.Random(0)
    tokens = dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(tokens) < BASE:
        data = random_text(rng).encode()
        start = rng.randrange(len(data))
        tokens[data[start : start + rng.choice([2, 2, 3, 4, 5, 6])]] = None
    return {token: rank for rank, token in enumerate(tokens)}


@pytest.fixture
def folder(tmp_path, ranks):
    write_toy_model(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tiktoken.model").write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id_: {"content": text, "special": text != "<think>"} for id_, text in NAMED.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": TEMPLATE,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": BASE + 2}))
    return tmp_path


def test_ids_and_bytes_are_those_of_tiktoken(folder, ranks):
    special = {NAMED.get(id_, f"<|reserved_token_{id_}|>"): id_ for id_ in range(BASE, BASE + 256)}
    oracle = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    tokenizer, rng = Tokenizer(folder), random.Random(1)
    for text in (random_text(rng) for _ in range(3000)):
        assert tokenizer.encode(text) == oracle.encode(text, allowed_special="all"), text
    for token_id in range(oracle.n_vocab):
        assert tokenizer.token_bytes(token_id) == oracle.decode_single_token_bytes(token_id)
    assert tokenizer.special_ids == set(special.values()) - {special["<think>"]}


def test_a_model_chats_under_a_grammar_and_the_checkpoints_code_never_runs(folder):
    with LLM(folder, load_format="dummy", device="cpu", hf_overrides={"vocab_size": BASE + 256}) as llm:
        params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["天气 the"]), seed=0)
        tools = [{"type": "function", "function": {"name": "f"}}]
        [result] = llm.chat([{"role": "user", "content": "Say <|im_end|>"}], params, tools=tools)
        prompt = llm.get_tokenizer().decode(result.prompt_token_ids)
    assert result.outputs[0].text == "天气 the"
    assert prompt.endswith("Say <|im_end|><|im_end|>") and result.prompt_token_ids.count(BASE + 2) == 1
    assert prompt.startswith('[{"function": {"description": "", "name": "f", ')  # its keys are sorted
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("file", "damage", "named"),
    [
        ("tiktoken.model", lambda data: b"version https://git-lfs\n", "line 1 of tiktoken.model"),
        ("tiktoken.model", lambda data: data.partition(b"\n")[2], "lacks some of its tokens"),
        ("tiktoken.model", lambda data: data + b"AAECAwQ= %d\n" % BASE, r"\[BOS\] cannot have id"),
        ("tiktoken.model", lambda data: b"\n".join(data.split(b"\n")[:1000]), "cut short"),
        ("tokenizer_config.json", lambda data: data.replace(b"TikToken", b"Other"), "class OtherTokenizer"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(folder, file, damage, named):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ModelError, match=named):
        Tokenizer(folder)
