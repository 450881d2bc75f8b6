"""How the attention kernels cut up their work. `test_kernels.py` checks their results."""

import os
import random
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tokenloom.kernels.batch import DecodeMetadata, PrefillMetadata, Span, query_tiles
from tokenloom.kernels.tiles.attention import DecodeTile
from tokenloom.kernels.tiles.hopper_attention import TILES, plan_work

pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("capability", [89, 120])
def test_the_widest_heads_the_most_drafts_and_real_matrices_fit_99_kib_of_shared_memory(capability):
    environ = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = [sys.executable, str(Path(__file__).with_name("compile_widest.py")), str(capability)]
    done = subprocess.run(script, env=environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(
    "pasts", [[0], [3_000_000], [900] * 9, [0, 50_000, 1, 64, 65], random.Random(0).choices(range(5000), k=11)], ids=str
)
def test_a_decode_steps_splits_cover_each_context_once(pasts, window):
    from tokenloom.kernels.gpu.decode_splits import plan_splits

    positions = torch.tensor(pasts, dtype=torch.int32, device=DEVICE)
    metadata = DecodeMetadata(positions, positions.argsort().int(), positions[:, None], 16, window)
    plan = plan_splits(metadata, kv_heads=1, tile=DecodeTile(16, 64, 4, 2, residents=2, least_split=64))
    table, merges = plan.splits.tolist(), [merge[:3] for merge in plan.merges.tolist() if merge[0]]
    expected_merges = []
    for request, past in enumerate(pasts):
        rows = [row for row, split in enumerate(table) if split[0] and split[1] == request]
        assert rows == list(range(rows[0], rows[0] + table[rows[0]][0]))
        assert {table[row][6] for row in rows} == {rows[0]}
        ranges = [table[row][4:6] for row in rows]
        assert (ranges[0][0], ranges[-1][1]) == (max(0, past + 1 - window) if window else 0, past)
        assert all(before[0] < before[1] == after[0] < after[1] for before, after in pairwise(ranges))
        if len(rows) > 1:
            expected_merges.append([len(rows), request, rows[0]])
    assert merges == expected_merges


def work_for(*spans):
    tiles = torch.tensor(query_tiles(spans))
    metadata = PrefillMetadata(tiles, tiles, tiles, 16, None, spans, tiles)
    return plan_work(metadata, TILES[128], heads=32, kv_heads=8, size=128, programs=132, may_split=True)


def test_a_short_turn_behind_a_long_context_fills_the_chip_and_a_long_prompt_is_not_split():
    assert 120 <= work_for(Span(0, 0, 50_000, 20)).items <= 132
    assert work_for(Span(0, 0, 24_576, 8192)).splits == 1


def test_a_long_context_among_short_prompts_starts_on_all_heads_at_once():
    assert work_for(Span(0, 0, 0, 8192)).heads_together == 1
    assert work_for(Span(0, 0, 100_000, 20), Span(1, 20, 0, 8000)).heads_together == 8
