"""Ranks with a parent each, which meet over TCP as on several hosts. Here all are on loopback."""

import os
import subprocess
import sys

import pytest

from tests.oracle import random_prompts, reference_logprobs, save_random_model

pytestmark = pytest.mark.opt_in  # each rank and each parent imports torch

SCRIPT = """
import json, os, sys
from tokenloom import LLM, SamplingParams
folder, tp, dp, prompts = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), json.loads(sys.argv[4])
settings = {"max_num_seqs": 4 + int(os.environ["RANK"])} if "differ" in sys.argv else {}
settings |= {"tensor_parallel_size": tp, "data_parallel_size": dp}
with LLM(folder, device="cpu", dtype="float32", skip_tokenizer_init=True, **settings) as llm:
    llm.reset_prefix_cache()
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(temperature=0, max_tokens=1))
    print([result.outputs[0].token_ids[0] for result in results])
"""


def torchrun(ranks, *arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), "--nnodes", "1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*launch, *map(str, arguments)], env=environ, capture_output=True, text=True, timeout=900)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    return save_random_model(tmp_path, "llama")


def test_two_replicas_of_two_ranks_serve_and_stop(model, tmp_path):
    prompts = random_prompts(9, 5, 20)
    done = torchrun(4, tmp_path / "script.py", tmp_path, 2, 2, prompts)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip() == str([reference_logprobs(model, prompt)[-1].argmax().item() for prompt in prompts])


def test_ranks_that_were_given_other_flags_are_refused(model, tmp_path):
    done = torchrun(2, tmp_path / "script.py", tmp_path, 2, 1, [[1]], "differ")
    assert done.returncode == 1
    assert "Ranks 0 and 1 differ in max_num_seqs: 4 and 5" in done.stderr


def test_a_check_starts_the_ranks_again_for_each_stage(model, tmp_path):
    done = torchrun(2, "-m", "tokenloom", "check", tmp_path, "--device", "cpu", "-tp", 2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count('from "one rank"') == done.stdout.count("Every stage that ran has passed") == 1
