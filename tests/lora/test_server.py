"""Adapters through `tokenloom serve`, with the official SDKs."""

import shutil

import anthropic
import openai
import pytest
import torch
import transformers

from tests.lora.adapters import ATTENTION, MLP, Tuned, save_adapter
from tests.lora.test_loading import pickled
from tests.oracle import SMOLLM2, random_model, reference_logprobs
from tests.server.harness import HELLO, scripted_server, wait_until
from tests.server.served_process import served
from tests.text.toy_model import VOCAB_SIZE, write_toy_model
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import engine_options
from tokenloom.session.adapters import allows_updates, read_lora_modules

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
ON_A_CPU = ["--device", "cpu", "--dtype", "float32", "--enable-lora"]
PROMPT = list(range(20, 60))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    write_toy_model(root / "base")
    base = random_model("llama", vocab_size=VOCAB_SIZE, max_position_embeddings=4096)
    base.save_pretrained(root / "base")
    tuned = {name: save_adapter(base, root / name, ATTENTION + MLP, seed) for seed, name in enumerate("abc")}
    modules = [f"sql={root / 'a'}", f'{{"name": "org/chat", "path": "{root / "b"}", "base_model_name": "origin"}}']
    flags = [*ON_A_CPU, "--served-model-name", "base", "--max-loras", "2", "--api-key", "key", "--lora-modules"]
    with served(root / "base", root, *flags, *modules, VLLM_ALLOW_RUNTIME_LORA_UPDATING="True") as server:
        server.http.headers["Authorization"] = "Bearer key"
        server.tuned = {"base": Tuned(base, None), "sql": tuned["a"], "org/chat": tuned["b"]}
        server.spare = tuned["c"]
        yield server


def assert_completes_as(server, name, model, prompt=PROMPT, tolerance=2e-4):
    extra = {"return_tokens_as_token_ids": True}
    answer = server.openai.completions.create(
        model=name, prompt=prompt, max_tokens=8, temperature=0, logprobs=1, extra_body=extra
    )
    logprobs = answer.choices[0].logprobs
    token_ids = [int(token.removeprefix("token_id:")) for token in logprobs.tokens]
    best = reference_logprobs(model, prompt + token_ids)[len(prompt) - 1 : -1].max(1)
    assert (answer.model, token_ids) == (name, best.indices.tolist())
    assert logprobs.token_logprobs == pytest.approx(best.values.tolist(), abs=tolerance)
    return answer


def test_adapters_are_listed_as_models(server):
    listed = [(model.id, model.parent) for model in server.openai.models.list()]
    assert listed == [("base", None), ("sql", "base"), ("org/chat", "origin")]
    assert server.openai.models.retrieve("org/chat").root == server.tuned["org/chat"].request.path
    assert [model.id for model in server.anthropic.models.list()] == list(server.tuned)


def test_every_dialect_takes_an_adapter_as_its_model(server):
    def texts(name):
        asked = {"model": name, "extra_body": {"temperature": 0}}
        chat = server.openai.chat.completions.create(messages=HELLO, max_tokens=8, **asked)
        response = server.openai.responses.create(input=HELLO, max_output_tokens=8, **asked)
        message = server.anthropic.messages.create(messages=HELLO, max_tokens=8, **asked)
        assert chat.model == response.model == message.model == name
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    prompt = server.post("/tokenize", messages=HELLO).json()["tokens"]
    expected = {name: assert_completes_as(server, name, own.model, prompt) for name, own in server.tuned.items()}
    assert len({answer.choices[0].text for answer in expected.values()}) == 3
    for name, answer in expected.items():
        assert {text.strip() for text in texts(name)} == {answer.choices[0].text.strip()}


def test_a_misspelt_adapter_never_gets_the_base_model(server):
    with pytest.raises(openai.NotFoundError, match="base, sql, org/chat"):
        server.openai.chat.completions.create(model="sqll", messages=HELLO)
    with pytest.raises(openai.NotFoundError):
        server.openai.responses.create(model="sqll", input="Hello")
    with pytest.raises(anthropic.NotFoundError):
        server.anthropic.messages.create(model="sqll", messages=HELLO, max_tokens=8)


def test_an_adapter_is_loaded_replaced_and_unloaded(server):
    first, second = server.spare, server.tuned["sql"]
    assert server.post(LOAD, lora_name="new", lora_path=first.request.path).is_success
    assert_completes_as(server, "new", first.model)
    assert server.post(LOAD, lora_name="new", lora_path=second.request.path).status_code == 400
    assert server.post(LOAD, lora_name="new", lora_path=first.request.path + "x", load_inplace=True).status_code == 400
    assert assert_completes_as(server, "new", first.model).usage.prompt_tokens_details.cached_tokens == 32
    assert server.post(LOAD, lora_name="new", lora_path=second.request.path, load_inplace=True).is_success
    assert assert_completes_as(server, "new", second.model).usage.prompt_tokens_details.cached_tokens == 0
    assert server.post(UNLOAD, lora_name="new", lora_int_id=4).is_success
    assert server.post(UNLOAD, lora_name="new").status_code == 404
    assert server.post("/v1/completions", model="new").status_code == 404


def test_requests_end_with_the_weights_that_they_began_with(server):
    """The last waits for a slot, and has not touched its adapter, when that is unloaded."""

    def stream(name, tokens):
        extra = {"ignore_eos": True}
        return server.openai.completions.create(
            model=name, prompt=PROMPT, max_tokens=tokens, temperature=0, stream=True, extra_body=extra
        )

    assert server.post(LOAD, lora_name="brief", lora_path=server.spare.request.path).is_success
    expected = assert_completes_as(server, "brief", server.spare.model).choices[0].text
    with stream("sql", 4000) as first, stream("org/chat", 4000) as second:
        next(first), next(second)
        waiting = stream("brief", 8)
        labels = 'max_lora="2",model_name="base",running_lora_adapters="org/chat,sql",waiting_lora_adapters="brief"'
        wait_until(lambda: f'vllm:lora_requests_info{{engine="0",{labels}}}' in server.http.get("/metrics").text)
        assert server.post(UNLOAD, lora_name="brief").is_success
    assert "".join(chunk.choices[0].text for chunk in waiting) == expected


def test_bad_loads_are_refused_and_the_server_goes_on(server, tmp_path):
    path = server.spare.request.path
    pickled(shutil.copytree(path, tmp_path / "pickled"))
    too_high = save_adapter(server.tuned["base"].model, tmp_path / "high", ["q_proj"], r=32).request.path
    for fields, cause in [
        ({"lora_name": "x"}, "lora_path"),
        ({"lora_name": "", "lora_path": path}, "lora_name"),
        ({"lora_name": "a\nb", "lora_path": path}, "cannot be printed"),
        ({"lora_name": "base", "lora_path": path}, "base model's name"),
        ({"lora_name": "x", "lora_path": f"{path}\0"}, "There is no folder"),
        ({"lora_name": "x", "lora_path": f"{path}/{'a' * 300}"}, "too long"),
        ({"lora_name": "x", "lora_path": str(tmp_path / "pickled")}, "is a pickle"),
        ({"lora_name": "x", "lora_path": too_high}, "--max-lora-rank"),
    ]:
        refused = server.post(LOAD, **fields)
        assert refused.status_code == 400 and cause in refused.json()["error"]["message"], fields
    for route in (LOAD, UNLOAD):
        body = {"lora_name": "sql", "lora_path": path}
        assert server.http.post(route, json=body, headers={"Authorization": "Bearer other"}).status_code == 401
    assert_completes_as(server, "sql", server.tuned["sql"].model)


def test_the_routes_are_off_without_their_flag(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", raising=False)
    options = engine_options(tmp_path, enable_lora=True)
    assert allows_updates(True, options) and not allows_updates(False, options)
    with pytest.raises(ConfigError, match="needs --enable-lora"):
        allows_updates(True, engine_options(tmp_path))
    with scripted_server(write_toy_model(tmp_path), options={"enable_lora": True}) as server:
        for route in (LOAD, UNLOAD):
            refused = server.post(route, lora_name="x", lora_path=str(tmp_path))
            assert refused.status_code == 404 and "--allow-runtime-lora-updating" in refused.text


def test_bad_lora_modules_are_refused_before_the_model_loads(llama):
    path, options = llama.tuned[1].request.path, engine_options(llama.folder, enable_lora=True)
    for values, cause in [([path], "NAME=PATH"), (['{"name": 1}'], "NAME=PATH"), ([f"a={path}"] * 2, "already")]:
        with pytest.raises(ConfigError, match=cause):
            read_lora_modules(values, options, ["base"])
    with pytest.raises(ConfigError, match="needs --enable-lora"):
        read_lora_modules([f"a={path}"], engine_options(llama.folder), ["base"])


@pytest.mark.opt_in
def test_smollm2_with_a_trained_adapter_matches_peft(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    question, taught = [{"role": "user", "content": "Who are you?"}], "I am a loom that weaves tokens."
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    reply = [*tokenizer.encode(taught), tokenizer.eos_token_id]
    model = save_adapter(base, tmp_path / "loom", "all-linear", size=0.0, r=16, lora_alpha=32).model
    optimizer = torch.optim.Adam([own for own in model.parameters() if own.requires_grad], 5e-4)
    for _ in range(12):
        optimizer.zero_grad()
        model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "loom")
    with served(SMOLLM2, tmp_path, *ON_A_CPU, "--lora-modules", f"loom={tmp_path / 'loom'}") as server:
        for name, oracle in (("loom", model), (SMOLLM2, base)):
            assert_completes_as(server, name, oracle, prompt, 1e-3)
            answer = server.openai.chat.completions.create(model=name, messages=question, temperature=0, max_tokens=20)
            assert (answer.choices[0].message.content == taught) == (name == "loom")
