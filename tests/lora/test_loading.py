"""An adapter's files, however they were saved; what is refused; and how long an adapter stays loaded."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.lora.adapters import ATTENTION, Tuned, assert_each_matches, save_adapter
from tests.oracle import assert_matches, load, random_model, random_prompts, save_random_model
from tokenloom import AsyncLLM, SamplingParams
from tokenloom.core.errors import ConfigError, InvalidRequestError
from tokenloom.lora.request import LoRARequest

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
PROMPTS = random_prompts(21)


@pytest.fixture(scope="module")
def llm(llama):
    with load(llama.folder, enable_lora=True, max_loras=2, block_size=4) as llm:
        yield llm


def with_tensors(change):
    return lambda folder: save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def with_config(encoding="utf-8", **changes):
    def rewrite(folder):
        (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes), encoding)

    return rewrite


def renamed(old, new):
    return with_tensors(lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()})


def pickled(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


def edited(tuned, folder, edit):
    shutil.copytree(tuned.request.path, folder)
    edit(folder)
    return Tuned(tuned.model, LoRARequest("edited", 1, folder))


SAME = {
    "pickled": pickled,
    "float64": with_tensors(lambda tensors: {name: tensor.double() for name, tensor in tensors.items()}),
    "without the wrapper's prefix": renamed("base_model.model.", ""),
    "compiled": renamed("base_model.model.", "base_model.model._orig_mod."),
    "with the adapter's name": renamed(".weight", ".default.weight"),
    "trained without the head": renamed("base_model.model.model.", "base_model.model."),
    "trained beside a tower": renamed("model.layers.", "model.language_model.layers."),
    "a config with a BOM": with_config("utf-8-sig"),
    "a config with nulls and later settings": with_config(bias=None, some_later_setting=None),
}


@pytest.mark.parametrize("form", SAME)
def test_an_adapter_works_however_it_was_saved(llama, llm, tmp_path, form):
    assert_each_matches(llm, PROMPTS, [edited(llama.tuned[3], tmp_path / "an adapter é", SAME[form])])


BROKEN = {
    "is truncated or damaged": lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]),
    "has neither adapter_model.safetensors": lambda folder: (folder / WEIGHTS).unlink(),
    "has no adapter_config.json": lambda folder: (folder / CONFIG).unlink(),
    "There is no folder": shutil.rmtree,
    "cannot be read as JSON": lambda folder: (folder / CONFIG).write_text("{"),
    "peft_type is IA3": with_config(peft_type="IA3"),
    "have rank 1, but its config says 2": with_config(r=2),
    r"not valid.*\$\.r": with_config(r=0),
    "not a regular expression": with_config(rank_pattern={"(": 1}),
    "99}' is not a regular expression": with_config(alpha_pattern={"a{99999999999999999999}": 1}),
    "pissa, rewrites the base model's weights": with_config(init_lora_weights="pissa"),
    "alora_invocation_tokens": with_config(alora_invocation_tokens=[1]),
    "holds NaN": with_tensors(lambda tensors: {name: tensor * torch.nan for name, tensor in tensors.items()}),
    "not the other factor": with_tensors(lambda tensors: {name: x for name, x in tensors.items() if "_A" in name}),
    "no lora_A or lora_B": with_tensors(lambda tensors: {}),
    "must be plain floats": with_tensors(lambda tensors: {name: x.to(torch.int8) for name, x in tensors.items()}),
    "gather them before saving": with_tensors(lambda tensors: {name: torch.zeros(0) for name in tensors}),
    "changes model.layers.7.self_attn.q_proj, and this model has no such": renamed("layers.1.", "layers.7."),
    "a vision tower takes no adapters": renamed("model.layers.1.", "model.visual.blocks.1."),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_broken_files_are_refused_with_the_cause(llama, llm, tmp_path, cause):
    with pytest.raises(InvalidRequestError, match=f"The adapter edited cannot be loaded: .*{cause}"):
        llm.generate(PROMPTS, lora_request=edited(llama.tuned[2], tmp_path / "adapter", BROKEN[cause]).request)
    assert_each_matches(llm, PROMPTS, [llama.tuned[2]], max_tokens=1)


def trained_in_full(base, folder, **config):
    tuned = save_adapter(base, folder, ["q_proj"], **config)
    with_tensors(lambda tensors: {name: x if "lora_" in name else x + 0.01 for name, x in tensors.items()})(folder)
    return tuned


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"modules_to_save": ["lm_head"]}, r"lm_head.weight \(modules_to_save\)"),
        ({"bias": "lora_only"}, r"q_proj.bias \(bias: lora_only\)"),
        ({"r": 17}, "has rank 17, and at most 16 fits. Raise --max-lora-rank"),
        ({"r": 17, "size": 0.0}, "has rank 17"),  # as before the first step of training
    ],
    ids=str,
)
def test_what_peft_can_save_but_cannot_be_honoured_is_refused_by_name(llama, llm, tmp_path, config, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        llm.generate(PROMPTS, lora_request=trained_in_full(llama.base, tmp_path, **config).request)


def test_an_adapter_of_another_model_is_refused(llm, tmp_path):
    other = save_adapter(random_model("llama", hidden_size=24), tmp_path, ATTENTION)
    with pytest.raises(InvalidRequestError, match=r"for another model: .*q_proj is \[24, 24\], .* is \[48, 48\]"):
        llm.generate(PROMPTS, lora_request=other.request)


def test_bad_requests_are_refused(llama, llm):
    request = llama.tuned[1].request
    for given, cause in [("sql", "must be a LoRARequest"), ([request] * 2, "1 prompts"), (["sql"], "must list")]:
        with pytest.raises(InvalidRequestError, match=cause):
            llm.generate(PROMPTS, lora_request=given)
    for fields, cause in [(("", 1, "a"), "lora_name"), (("a", "b", "c"), "lora_int_id"), (("a", 1, ""), "lora_path")]:
        with pytest.raises(InvalidRequestError, match=cause):
            LoRARequest(*fields)
    with load(llama.folder) as plain, pytest.raises(InvalidRequestError, match="--enable-lora"):
        plain.generate(PROMPTS, lora_request=request)


def test_target_modules_limit_the_room_and_the_adapters(llama, llm):
    def room(llm):
        return sum(tensor.nbytes for tensor in llm.session.engine.engine.runner.adapters.device_tensors)

    with load(llama.folder, enable_lora=True, max_loras=2, lora_target_modules=["qkv_proj"]) as narrow:
        assert 0 < room(narrow) < room(llm) / 3
        assert_each_matches(narrow, PROMPTS, [llama.tuned[2]])
        with pytest.raises(InvalidRequestError, match="up_proj, and --lora-target-modules leaves it out"):
            narrow.generate(PROMPTS, lora_request=llama.tuned[4].request)
    with pytest.raises(ConfigError, match=r"names c_attn\. This model has .*q_proj"):
        load(llama.folder, enable_lora=True, lora_target_modules=["c_attn"])


def test_a_model_on_the_generic_path_refuses_enable_lora(tmp_path):
    save_random_model(tmp_path, "gpt_neox")
    with pytest.raises(ConfigError, match="runs on transformers' own modules"):
        load(tmp_path, enable_lora=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_new_weights_under_an_old_name_leave_no_stale_prefix(llama, llm, tmp_path, in_place):
    for step in range(3):
        model = save_adapter(llama.base, tmp_path, ATTENTION, seed=step).model
        request = LoRARequest("policy", 1 if in_place else 1 + step, tmp_path, load_inplace=in_place)
        cached = [assert_each_matches(llm, PROMPTS, [Tuned(model, request)])[0].num_cached_tokens for _ in range(2)]
        assert cached == [0, 20]


def test_a_loaded_adapter_no_longer_needs_its_files(llama, llm, tmp_path):
    tuned = save_adapter(llama.base, tmp_path / "gone", [*ATTENTION, "embed_tokens"])
    assert_each_matches(llm, PROMPTS, [tuned])
    assert_each_matches(llm, PROMPTS * 2, llama.tuned[1:3])  # which take both slots
    (tmp_path / "gone" / WEIGHTS).write_bytes(b"")
    assert_each_matches(llm, random_prompts(9, seed=5), [tuned])


def test_a_call_may_name_more_adapters_than_stay_in_host_memory(llama, llm):
    models = [llama.tuned[2 + 2 * (at % 2)] for at in range(40)]
    tuned = [Tuned(own.model, LoRARequest(f"step {at}", at, own.request.path)) for at, own in enumerate(models)]
    assert_each_matches(llm, random_prompts(*[2] * 40), tuned, max_tokens=1)
    assert_each_matches(llm, PROMPTS, tuned[-1:])
    assert len(llm.session.engine.engine.runner.adapters._loaded) == 32


def test_embeddings_take_adapters(llama):
    prompts, tuned = random_prompts(9, 9, 9), [llama.tuned[at] for at in (2, 0, 3)]
    with load(llama.folder, enable_lora=True, runner="pooling") as llm:
        results = llm.embed(prompts, lora_request=[own.request for own in tuned])
    for own, prompt, result in zip(tuned, prompts, results, strict=True):
        with torch.no_grad():
            state = own.model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[-1][0, -1]
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), state / state.norm(), atol=1e-4, rtol=0)


def test_coroutines_bring_their_own_adapters_to_two_ranks(llama):
    async def last_result(engine, prompt, request):
        params = SamplingParams(temperature=0, max_tokens=6, logprobs=2, prompt_logprobs=1)
        return [result async for result in engine.generate(prompt, params, lora_request=request)][-1]

    async def run(engine):
        with pytest.raises(InvalidRequestError, match="There is no folder"):
            await last_result(engine, [1], LoRARequest("missing", 1, llama.folder / "missing"))
        pairs = zip(random_prompts(7, 20, 3, 1, 12), llama.tuned, strict=True)
        return await asyncio.gather(*(last_result(engine, prompt, own.request) for prompt, own in pairs))

    settings = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "tensor_parallel_size": 2}
    with AsyncLLM(llama.folder, enable_lora=True, max_loras=2, **settings) as engine:
        for own, result in zip(llama.tuned, asyncio.run(run(engine)), strict=True):
            assert_matches(own.model, [result], 2e-4)


def test_an_adapter_is_loaded_only_while_no_other_thread_may_run_steps(llama, llm, monkeypatch):
    control, was_locked = llm.session.engine.control, []
    monkeypatch.setattr(
        llm.session.engine, "control", lambda own: was_locked.append(llm._lock.locked()) or control(own)
    )
    model, request = llama.tuned[1]
    assert_each_matches(llm, PROMPTS, [Tuned(model, LoRARequest("of a thread", 1, request.path))])
    assert was_locked and all(was_locked)
