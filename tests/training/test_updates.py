"""New weights give the bits of an engine that was started on them, and a bad update never leaves a mix serving."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.drafters import save_case
from tests.lora.adapters import ATTENTION, assert_each_matches, generate_with, save_adapter
from tests.marks import opt_in_unless
from tests.models import catalog, tiny
from tests.moe import tiny as moe
from tests.oracle import assert_matches, generate, load
from tests.quant.writers import SCHEMES, save_scheme
from tests.training.models import DENSE, GENERIC, PROMPTS, bits, fresh_bits, trained
from tests.vision import checkpoints as seeing
from tests.vision import engines as vision
from tokenloom import TokenloomError
from tokenloom.core.errors import EngineUnavailableError, InvalidRequestError, ModelError

BY_DEFAULT = {
    "smolvlm",
    "llama",
    "tied",
    "gpt2",
    "gemma",
    "deepseek_v3",
    "gemma4_moe",
    "nemotron_h",
    "mixtral",
    "awq",
    "nvfp4",
}
NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


def by_default(names):
    return opt_in_unless(names, BY_DEFAULT & set(names))


def saved_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def one_by_one(llm, tensors, seed=0):
    pairs = list(tensors.items())
    random.Random(seed).shuffle(pairs)
    for pair in pairs:
        llm.update_weights([pair])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("family", by_default([*DENSE, *GENERIC, *moe.FAMILIES, *tiny.FAMILIES, *catalog.FAMILIES]))
def test_every_way_in_gives_a_fresh_engines_bits(tmp_path, family):
    models = trained(tmp_path, family)
    expected = fresh_bits(models.new_folder)
    with load(models.old_folder) as llm:
        before = bits(llm)
        assert before != expected
        llm.update_weights(models.new.named_parameters())
        assert bits(llm) == expected
        llm.update_weights(models.old_folder)
        assert bits(llm) == before
        one_by_one(llm, models.new.state_dict() if family == "gpt2" else saved_tensors(models.new_folder))
        assert bits(llm) == expected
        llm.update_weights(models.old.state_dict())
        assert bits(llm) == before
        one_by_one(llm, dict(models.new.named_parameters()))
        assert bits(llm) == expected


@pytest.mark.parametrize("name", by_default(SCHEMES))
def test_packed_weights_may_come_apart_from_their_scales(tmp_path, name):
    model = save_scheme(tmp_path, name)
    with load(tmp_path, enable_sleep_mode=True) as llm:
        expected = bits(llm)
        for send in (lambda: one_by_one(llm, saved_tensors(tmp_path)), lambda: llm.update_weights(tmp_path)):
            llm.sleep(2)
            llm.wake_up()
            send()
            assert bits(llm) == expected
        assert_matches(model, generate(llm, PROMPTS), 3e-4)


@pytest.mark.parametrize("scales", [None, torch.ones(3, 3)], ids=["missing", "misshapen"])
def test_a_folder_with_bad_scales_changes_nothing(tmp_path, scales):
    model, name = save_scheme(tmp_path, "awq"), "model.layers.1.self_attn.o_proj.scales"
    doubled = {key: 2 * x if key.endswith("scales") else x for key, x in saved_tensors(tmp_path).items() if key != name}
    (folder := tmp_path / "new").mkdir()
    save_file(doubled | ({} if scales is None else {name: scales}), folder / "model.safetensors")
    with load(tmp_path) as llm:
        with pytest.raises(ModelError, match=name):
            llm.update_weights(folder)
        assert_matches(model, generate(llm, PROMPTS), 3e-4)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_plain_weights_are_quantised_as_at_start(llama, quantization):
    with load(llama.old_folder, quantization=quantization) as llm:
        llm.update_weights(llama.new.named_parameters())
        assert bits(llm) == fresh_bits(llama.new_folder, quantization=quantization)


@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_parallel_size": 2, "enable_expert_parallel": True},
        pytest.param({"tensor_parallel_size": 3}, marks=pytest.mark.opt_in),
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.opt_in),
        pytest.param({"data_parallel_size": 2, "enable_expert_parallel": True}, marks=pytest.mark.opt_in),
    ],
    ids=str,
)
def test_several_ranks_take_updates_and_refuse_them_together(tmp_path, layout):
    models = trained(tmp_path, "minimax_m2")
    with load(models.old_folder, enable_sleep_mode=True, **layout) as llm:
        generate(llm, PROMPTS)
        llm.update_weights(models.new.named_parameters())
        assert_matches(models.new, generate(llm, PROMPTS))
        # Only the last rank holds this expert.
        wrong = saved_tensors(models.old_folder)
        wrong["model.layers.1.block_sparse_moe.experts.5.w1.weight"] = torch.zeros(3, 3)
        with pytest.raises(ModelError, match=r"experts.5.w1.weight has the shape \[3, 3\]"):
            llm.update_weights(wrong)
        llm.sleep()
        llm.wake_up()
        assert_matches(models.new, generate(llm, PROMPTS))
        one_by_one(llm, saved_tensors(models.old_folder))
        assert_matches(models.old, generate(llm, PROMPTS))
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(models.new_folder)
        assert_matches(models.new, generate(llm, PROMPTS))


def test_an_mtp_layer_is_updated_where_it_comes_and_kept_where_not(tmp_path):
    target, _, drafts = save_case(tmp_path, "mtp, deepseek")
    prompts, drafts = [[token % 6 for token in prompt] for prompt in PROMPTS], drafts | {"adaptive": False}
    tensors = {name: x for file in tmp_path.glob("*.safetensors") for name, x in load_file(file).items()}

    def accepted(llm):
        before = llm.session.engine.stats.accepted_tokens
        assert_matches(target, generate(llm, prompts, max_tokens=20), 3e-4)
        return llm.session.engine.stats.accepted_tokens - before

    with load(tmp_path, speculative_config=drafts, enable_sleep_mode=True) as llm:
        expected = accepted(llm)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(target.named_parameters())
        assert accepted(llm) == expected > 0
        llm.update_weights({name: -x if "eh_proj" in name else x for name, x in tensors.items()})
        assert accepted(llm) != expected


FAULTS = {
    "a wrong shape": ({DOWN: torch.zeros(48, 71)}, ModelError, r"down_proj.weight has the shape \[48, 71\]"),
    "a wrong dtype": ({NORM: torch.zeros(48, dtype=torch.int64)}, ModelError, "stored as int64"),
    "a deeper model": ({"model.layers.2.input_layernorm.weight": torch.ones(48)}, ModelError, "no place for model.l"),
    "no tensor": ({NORM: [1.0]}, InvalidRequestError, "pairs"),
    "a meta tensor": ({NORM: torch.ones(48, device="meta")}, InvalidRequestError, "meta"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_collection_or_folder_leaves_the_old_model_serving(llama, tmp_path, monkeypatch, fault):
    monkeypatch.setattr("tokenloom.session.weight_sources.BUCKET_BYTES", 1000)
    change, kind, said = FAULTS[fault]
    wrong = saved_tensors(llama.new_folder) | change
    with load(llama.old_folder) as llm:
        with pytest.raises(kind, match=said):
            llm.update_weights(wrong)
        if kind is ModelError:
            save_file(wrong, tmp_path / "model.safetensors")
            with pytest.raises(kind, match=said):
                llm.update_weights(tmp_path)
        assert_matches(llama.old, generate(llm, PROMPTS))


def test_a_folder_that_is_incomplete_damaged_or_absent_changes_nothing(llama, tmp_path):
    file = tmp_path / "model.safetensors"
    with load(llama.old_folder) as llm:
        for source, said in [(tmp_path / "absent", "not a folder"), (tmp_path, "no safetensors"), ([], "no tensors")]:
            with pytest.raises(ModelError, match=said):
                llm.update_weights(source)
        save_file({name: x for name, x in saved_tensors(llama.new_folder).items() if name != NORM}, file)
        with pytest.raises(ModelError, match=f"lacks {NORM}"):
            llm.update_weights(tmp_path)
        file.write_bytes((llama.new_folder / file.name).read_bytes()[:-100])
        with pytest.raises(ModelError, match="truncated"):
            llm.update_weights(tmp_path)
        with pytest.raises(InvalidRequestError, match="named_parameters"):
            llm.update_weights(llama.new)
        assert_matches(llama.old, generate(llm, PROMPTS))


@pytest.mark.parametrize("error", [RuntimeError("the gather failed"), KeyboardInterrupt()])
def test_an_update_that_breaks_off_stops_serving_until_a_whole_one_comes(llama, monkeypatch, error):
    monkeypatch.setattr("tokenloom.session.weight_sources.BUCKET_BYTES", 1000)
    pairs = list(llama.new.named_parameters())

    def breaking():
        yield from pairs[:9]
        raise error

    with load(llama.old_folder) as llm:
        with pytest.raises(type(error)):
            llm.update_weights(breaking())
        with pytest.raises(EngineUnavailableError, match="broke off"):
            bits(llm)
        with pytest.raises(ModelError, match="needs a whole model"):
            llm.update_weights(pairs[9:], partial=True)
        llm.update_weights(pairs[9:])
        with pytest.raises(EngineUnavailableError, match=r"lacks model\.embed_tokens"):
            bits(llm)
        llm.update_weights(pairs)
        assert bits(llm) == fresh_bits(llama.new_folder)


def test_a_bucket_that_repeats_a_tensor_begins_anew(llama):
    old, new = (list(model.named_parameters()) for model in (llama.old, llama.new))
    with load(llama.old_folder) as llm:
        llm.update_weights(old[:12])
        llm.update_weights(new[10:])  # together they name every tensor, but of two models
        with pytest.raises(EngineUnavailableError, match="incomplete"):
            bits(llm)
        llm.update_weights(new[:10])
        assert_matches(llama.new, generate(llm, PROMPTS))


def test_a_trainers_autocast_does_not_reach_the_engine(llama):
    with torch.autocast("cpu", torch.bfloat16), load(llama.old_folder) as llm:
        llm.update_weights(llama.new.named_parameters())
        within = bits(llm)
    assert within == fresh_bits(llama.new_folder)


def test_an_iterator_may_refill_its_tensors(llama):
    def through_one_buffer():
        buffer = torch.empty(10_000)
        for name, tensor in llama.new.named_parameters():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    with load(llama.old_folder) as llm:
        llm.update_weights(through_one_buffer())
        assert_matches(llama.new, generate(llm, PROMPTS))


def test_a_partial_update_keeps_the_other_tensors(tmp_path):
    models = trained(tmp_path, "llama")
    with load(models.old_folder) as llm:
        generate(llm, PROMPTS)
        models.old.load_state_dict(part := {DOWN: models.new.state_dict()[DOWN]}, strict=False)
        llm.update_weights(part, partial=True)
        assert_matches(models.old, generate(llm, PROMPTS))
        one_by_one(llm, models.new.state_dict())  # and it is no part of the next
        assert_matches(models.new, generate(llm, PROMPTS))


@pytest.mark.parametrize("family", ["tied", "gpt2"])
def test_a_tied_head_may_come_first_or_last_but_must_not_differ(tmp_path, family):
    models = trained(tmp_path, family)
    head, rest = models.new.lm_head.weight, list(models.new.named_parameters())
    with load(models.old_folder) as llm:
        for calls in ([rest, [("lm_head.weight", head)]], [[("lm_head.weight", head)], rest]):
            llm.update_weights(models.old_folder)
            llm.update_weights(models.old.state_dict())
            for call in calls:
                llm.update_weights(call)
            assert_matches(models.new, generate(llm, PROMPTS))
        with pytest.raises(TokenloomError, match=r"lm_head\.weight differs"):
            llm.update_weights([*models.old.named_parameters(), ("lm_head.weight", head)])
        assert_matches(models.new, generate(llm, PROMPTS))


def test_the_host_tier_keeps_no_stale_prefix(llama):
    with load(llama.old_folder, kv_offloading_size=0.01, block_size=4, num_gpu_blocks_override=14) as llm:
        bits(llm)
        assert llm.session.engine.stats.used_host_pages > 0
        llm.update_weights(llama.new_folder)
        results = generate(llm, PROMPTS)
        assert [result.num_cached_tokens for result in results] == [0, 0, 0]
        assert_matches(llama.new, results)


def test_an_adapter_outlasts_sleep_and_applies_to_the_new_weights(llama, tmp_path):
    tuned = save_adapter(llama.new, tmp_path / "adapter", ATTENTION)
    with load(llama.old_folder, enable_lora=True, enable_sleep_mode=True) as llm:
        generate_with(llm, PROMPTS, [tuned] * 3)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(llama.new_folder)
        assert_each_matches(llm, PROMPTS, [tuned] * 3)


@pytest.mark.parametrize("family", by_default(seeing.FAMILIES))
def test_a_tower_is_updated_where_it_comes_and_kept_where_not(tmp_path, family):
    reference = seeing.Reference.saved(tmp_path, family)
    prompts = vision.mixed_prompts(reference)[:2]
    with vision.start(reference, enable_sleep_mode=True) as llm:
        vision.generate(llm, prompts)
        with torch.no_grad():
            for parameter in reference.model.parameters():
                parameter.mul_(0.9)
        llm.update_weights(reference.model.named_parameters())
        reference.assert_matches(prompts, vision.generate(llm, prompts))
        llm.sleep(2)
        llm.wake_up()
        of_text = ("model.language_model.", "model.text_model.", "lm_head.")
        llm.update_weights(pair for pair in reference.model.named_parameters() if pair[0].startswith(of_text))
        prompts = vision.mixed_prompts(reference)[2:]
        reference.assert_matches(prompts, vision.generate(llm, prompts))


def test_buckets_may_bring_a_tower_that_the_last_update_did_not_but_must_mend_one_that_broke_off(tmp_path):
    reference = seeing.Reference.saved(tmp_path, "qwen3_vl")
    prompts, pairs = vision.mixed_prompts(reference)[:1], list(reference.model.named_parameters())
    tower, text = ([pair for pair in pairs if ("visual" in pair[0]) == wanted] for wanted in (True, False))
    broken = [(name, 2 * tensor) for name, tensor in tower[:9]]
    with vision.start(reference) as llm:
        for calls in (
            [text, tower[:9], tower[9:] + text[:9], text[9:]],
            [text, broken, text[:9], text[9:], tower[:9], tower[9:]],
        ):
            for call in calls:
                llm.update_weights(call)
            reference.assert_matches(prompts, vision.generate(llm, prompts))
        for fails in (False, True):
            llm.update_weights(text + broken)
            if fails:
                with pytest.raises(ModelError, match="no place"):
                    llm.update_weights({"nonsense": torch.ones(1)})
            llm.update_weights(text)
            with pytest.raises(EngineUnavailableError, match=r"lacks model\.visual"):
                vision.generate(llm, prompts)
            llm.update_weights(tower)
            reference.assert_matches(prompts, vision.generate(llm, prompts))


def test_a_buffer_that_a_broken_update_wrote_must_come_again(tmp_path):
    models, name = trained(tmp_path, "deepseek_v3"), "model.layers.1.mlp.gate.e_score_correction_bias"
    with load(models.old_folder) as llm:
        llm.update_weights({name: torch.randn_like(bias := models.new.get_buffer(name)), NORM: torch.ones(48)})
        llm.update_weights(models.new.named_parameters())
        with pytest.raises(EngineUnavailableError, match=f"lacks {name}"):
            bits(llm)
        llm.update_weights({name: bias})
        llm.update_weights(models.new.named_parameters())
        assert_matches(models.new, generate(llm, PROMPTS))


def test_a_part_that_cannot_be_placed_is_refused(tmp_path):
    models, expert = trained(tmp_path, "mixtral"), "model.layers.1.block_sparse_moe.experts.3.w1.weight"
    with load(models.old_folder) as llm, pytest.raises(ModelError, match="no place"):
        llm.update_weights({expert: saved_tensors(models.new_folder)[expert]}, partial=True)
