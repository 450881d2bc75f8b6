"""Tiles: the rules, the tables, and the tuner that writes them."""

import json
from dataclasses import replace
from itertools import product

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.tune_tables import FORMATS, MODELS
from tests.oracle import generate, load, random_prompts, save_random_model
from tokenloom.bench.kernel_check import check_kernel
from tokenloom.bench.kernel_tune import plan_searches
from tokenloom.cli.main import app
from tokenloom.core.errors import ConfigError
from tokenloom.core.options import engine_options
from tokenloom.kernels.matrix import MXFP4, Format
from tokenloom.kernels.op import TOKEN_BUCKETS, Platform
from tokenloom.kernels.ops.activation import SILU
from tokenloom.kernels.ops.attention import DECODE_ATTENTION
from tokenloom.kernels.ops.experts import GROUPED_GATE_UP, GROUPED_LINEAR, GroupedCase
from tokenloom.kernels.ops.linear import LINEAR, LinearCase
from tokenloom.kernels.ops.quantized import SCALED_GATE_UP, SCALED_LINEAR, ScaledCase
from tokenloom.kernels.registry import Registry, detect_platform
from tokenloom.kernels.tiles.gemm import GEMM_TILING, GemmTile
from tokenloom.kernels.tiles.hopper_gemm import HOPPER_TILING
from tokenloom.kernels.tiles.table import SHIPPED, read_table, table_path, update_table
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.meta_model import MetaModel
from tokenloom.models.describe import describe_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
H200 = Platform("cuda", (9, 0), True, card="NVIDIA H200", multiprocessors=132, shared_memory=227 * 1024)
H100 = replace(H200, card="NVIDIA H100 80GB HBM3")
UNKNOWN = replace(H200, card="Some Card (96GB)")
ADA = Platform("cuda", (8, 9), True, card="Ada", multiprocessors=128, shared_memory=99 * 1024)
FP8, BLOCKS, INT8 = Format("fp8"), Format("fp8", 128, 128), Format("int8")
DOWN = LinearCase(tokens=16, rows=4096, columns=12288)
EXPERTS = GroupedCase(tokens=9, experts=2, choices=2, rows=400, columns=256, gate=SILU)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_TILES_DIR", str(tmp_path / "tiles"))
    return tmp_path / "tiles"


def bound_by(model, platform, **flags):
    registry, options = Registry(platform), engine_options(model, **flags)
    MetaModel(describe_model(ConfigFiles(options, config_only=True)), options, "cuda", kernels=registry)
    return registry


def store(tables, platform, case, tile):
    tiling = GEMM_TILING if isinstance(tile, GemmTile) else HOPPER_TILING
    entries = {tiling.name: {tiling.key(case): tile._asdict()}}
    update_table(table_path(tables, platform.card), entries, {})


@pytest.mark.parametrize(
    ("op", "case", "tile"),
    [
        (LINEAR, LinearCase(tokens=19, rows=70, columns=600, gated=True, bias=True), GemmTile(16, 64, 64, 4, 3, 3)),
        (
            SCALED_LINEAR,
            ScaledCase(tokens=3, rows=70, columns=640, format=BLOCKS, adds=True),
            GemmTile(16, 64, 256, 4, 3, 2),
        ),
        (
            SCALED_GATE_UP,
            ScaledCase(tokens=3, rows=400, columns=512, format=BLOCKS, gated=True),
            GemmTile(16, 256, 128, 8, 3, 2),
        ),
        (GROUPED_GATE_UP, replace(EXPERTS, format=BLOCKS, quantized_inputs=True), GemmTile(16, 256, 128, 8, 3)),
    ],
    ids=["uneven splits", "splits over blocks", "quantised in the epilogue", "the same for experts"],
)
def test_tiles_that_small_cases_never_get_are_right_and_leave_their_counters_clean(op, case, tile):
    pytest.importorskip("triton")
    kernel = replace(next(kernel for kernel in op.kernels if kernel.tiling is GEMM_TILING), tile=tile)
    for _ in range(2):
        verdict = check_kernel(op, kernel, replace(case, dtype=torch.float16), DEVICE)
        assert verdict.passed, verdict


@pytest.mark.parametrize("platform", [UNKNOWN, ADA], ids=["hopper", "ada"])
def test_every_shape_gets_a_pipelined_tile_within_shared_memory(platform):
    formats = [(None, False), (MXFP4, False), *product([FP8, BLOCKS, INT8, Format("fp8", 1, 32)], [False, True])]
    for (format, quantized), tokens, experts, dtype in product(
        formats, (2, 64, 512, 8192), (1, 32), (torch.bfloat16, torch.float32)
    ):
        case = GroupedCase(tokens=tokens, experts=experts, choices=1, rows=5760, columns=5120, dtype=dtype)
        case = replace(case, format=format, quantized_inputs=quantized)
        shape = case.gemm_shape
        for tile in (GEMM_TILING.rule(platform, case), *GEMM_TILING.candidates(platform, case)):
            step = tile.columns * (tile.rows * shape.weight_bytes + tile.tokens * shape.input_bytes)
            assert 3 * step <= tile.stages * step <= platform.shared_memory, (case, tile)


def test_a_short_matrix_is_split_to_fill_the_card_and_a_tall_one_is_not():
    tall = replace(DOWN, rows=24576, columns=4096)
    short_tile, tall_tile = (GEMM_TILING.rule(UNKNOWN, case) for case in (DOWN, tall))
    assert 100 <= DOWN.rows // short_tile.rows * short_tile.splits <= 264
    assert tall_tile.splits == 1
    short_tile, tall_tile = (HOPPER_TILING.rule(UNKNOWN, case) for case in (DOWN, tall))
    assert DOWN.rows // short_tile.rows * short_tile.splits >= 100  # it never starts more programs than there are SMs
    assert tall_tile.splits == 1


def test_experts_dealt_to_eight_ranks_keep_the_token_tile_of_their_own_load():
    def token_tiles(**layout):
        bound = bound_by("Qwen3-30B-A3B", UNKNOWN, **layout).bound
        own = [chosen for (op, _), chosen in bound.items() if op is GROUPED_LINEAR]
        return {chosen.choices[TOKEN_BUCKETS.index(128)].kernel.tile.tokens for chosen in own}

    assert token_tiles() == token_tiles(tensor_parallel_size=8, enable_expert_parallel=True) == {16}


def test_the_users_table_goes_over_the_shipped_one_and_warm_up_follows_it(tables):
    shipped = Registry(H200).choose(LINEAR, DOWN).kernel.tile
    assert shipped._asdict() == read_table(table_path(SHIPPED, H200.card))["hopper_gemm"][HOPPER_TILING.key(DOWN)]
    other, wider = (
        next(tile for tile in HOPPER_TILING.candidates(H200, DOWN) if tile != shipped),
        replace(DOWN, rows=6144),
    )
    store(tables, H200, DOWN, other)
    store(tables, H200, wider, HOPPER_TILING.candidates(H200, wider)[0])
    registry = Registry(H200)
    assert registry.bind(LINEAR, DOWN)[9].keywords == {"tile": other}
    assert registry.turning_points() == {2, 32, 64, 128}
    assert Registry(UNKNOWN).choose(LINEAR, DOWN).kernel.tile == HOPPER_TILING.rule(UNKNOWN, DOWN)


def test_a_stored_tile_that_may_not_fit_is_named_once_and_not_used(tables, caplog):
    store(tables, ADA, DOWN, GemmTile(16, 256, 256, 8, 8))
    chosen = Registry(ADA).bind(LINEAR, DOWN)
    assert chosen[16].keywords == {"tile": GEMM_TILING.rule(ADA, DOWN)}
    assert caplog.text.count("4096x12288 16-bit by 16 16-bit is out of date") == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 1, "tiles": {"gemm"', "cannot be read"),
        ('{"format_version": 1, "tiles": {"gemm": {"a": {"rows": "many"}}}}', "Expected `int`"),
        ('{"format_version": 2, "tiles": []}', "has format 2"),
    ],
)
def test_a_damaged_table_is_refused_by_name_and_not_overwritten(tables, text, cause):
    tables.mkdir()
    path = table_path(tables, UNKNOWN.card)
    path.write_text(text)
    for use in (lambda: Registry(UNKNOWN), lambda: update_table(path, {}, {})):
        with pytest.raises(ConfigError, match=f"Some-Card-96GB.json .*{cause}"):
            use()
    assert path.read_text() == text


@pytest.mark.parametrize(("model", "flags"), [("Qwen3-8B", {"quantization": "fp8"}), ("gpt-oss-20b", {})])
@pytest.mark.parametrize("card", [H100, H200], ids=["H100", "H200"])
def test_a_shipped_table_is_current_and_covers_what_a_model_runs(model, flags, card, caplog, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    registry, table = bound_by(model, card, **flags), read_table(table_path(SHIPPED, card.card))
    shapes = [(op, case, chosen.used) for (op, case), chosen in registry.bound.items() if hasattr(case, "gemm_shape")]
    searches = plan_searches(shapes, registry)
    assert len(searches) > 10
    for search in searches:
        assert search.kernel.tile._asdict() == table[search.op.table_name(search.kernel)][search.key]
    assert "out of date" not in caplog.text


@pytest.mark.parametrize("card", [H100, H200], ids=["H100", "H200"])
def test_no_shipped_tile_of_any_tuned_model_is_out_of_date(card, caplog, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, _, format in (model.rpartition(":") for model in MODELS):
        flags = FORMATS[format]
        if name == "Qwen/Qwen3.5-27B":  # it has no preset, so its MLP stands in
            widths = {"hidden_size": 5120, "intermediate_size": 17408}
            name, flags = "Qwen3-8B", {"hf_overrides": flags["hf_overrides"] | widths}
        bound_by(name, card, **flags)
    assert "out of date" not in caplog.text


@pytest.mark.parametrize(
    ("card", "flags", "kernel"),
    [
        (H100, {}, "gluon"),
        (H100, {"block_size": 8}, "triton"),
        (H100, {"kv_cache_dtype": "fp8"}, "triton"),
        (ADA, {}, "triton"),
    ],
)
def test_gluon_attends_only_to_one_token_a_request_and_never_to_drafts(card, flags, kernel):
    bound = bound_by("Qwen3-8B", card, **flags).bound
    names = {
        case.one_token_each: {choice.kernel.name for choice in chosen.choices[1:]}
        for (op, case), chosen in bound.items()
        if op is DECODE_ATTENTION
    }
    assert names == {True: {kernel}, False: {"triton"}}


def test_one_tokens_products_are_tuned_with_the_norms_that_they_run_with():
    registry = bound_by("Qwen3-8B", H100, quantization="int4")
    shapes = [(op, case, chosen.used) for (op, case), chosen in registry.bound.items() if hasattr(case, "gemm_shape")]
    cases = [search.case for search in plan_searches(shapes, registry) if search.case.tokens == 1]
    assert sorted((case.rows, case.columns, case.norm) for case in cases) == [
        (4096, 4096, False),
        (4096, 12288, False),
        (6144, 4096, True),
        (24576, 4096, True),
        (151936, 4096, True),
    ]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the same kernels for real")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("family", "fused"), [("qwen3", "scaled_gate_up"), ("qwen3_moe", "grouped_gate_up")])
def test_quantising_in_the_kernel_before_gives_what_a_launch_of_its_own_does(tmp_path, family, fused):
    pytest.importorskip("triton")
    save_random_model(tmp_path, family, num_hidden_layers=1)
    apart = {"scaled_linear": "torch"}
    logprobs = []
    for kernels in (apart, apart | {fused: "torch", "rms_norm_quantize": "triton"}):
        with load(tmp_path, quantization="int8", kernels=kernels) as llm:
            [output] = generate(llm, random_prompts(6), max_tokens=1, prompt_logprobs=0)
            logprobs.append([next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]])
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def tune(*arguments):
    return CliRunner().invoke(app, ["kernels", "tune", *arguments], catch_exceptions=False)


def test_tuning_without_a_gpu_says_so(tables):
    with pytest.raises(ConfigError, match="needs a CUDA device"):
        tune("--device", "cpu")
    assert not tables.exists()


@pytest.mark.gpu
def test_the_engine_gets_the_tiles_that_the_tuner_found(tables, tmp_path):
    done = tune("router_logits", "--seconds", "40", "--json", str(tmp_path / "report.json"))
    assert done.exit_code == 0, done.output
    searches = json.loads((tmp_path / "report.json").read_text())["searches"]
    assert searches
    assert not [tile for search in searches for tile in search["tiles"] if tile["failure"]]
    stored = read_table(table_path(tables, detect_platform(DEVICE).card))["gemm"]
    assert stored == {search["shape"]: search["best"] for search in searches}
