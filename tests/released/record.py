"""Wrote the folder 0.1.0, with that release on the path: `PYTHONPATH=RELEASE/src python -m tests.released.record DIR`.

What a release wrote is never written again. A later release gets a folder of its own.
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import onnx

from tests.onnx.graphs import block
from tests.released import surface
from tests.released.test_stored_files import BATCH, BENCH, run
from tests.text.toy_model import write_toy_model

# Reachable, but in no page of the docs.
UNDOCUMENTED = {
    "tokenloom.modeling.ModuleSpec": "exchanged_rows",
    "tokenloom.modeling.Call": "EXCHANGE",
    "tokenloom.modeling.Shard": "over_vocabulary",
    "tokenloom.modeling.Site": "has (?!channels$|parameter$|device$|dtype$)",
}
HELLO = [{"role": "user", "content": "Héllo"}]
RECORDS = [
    {"prompt": "The weather", "max_tokens": 3},
    {"id": "chat", "messages": HELLO},
    {"prompt_token_ids": [5, 6], "n": 2, "logprobs": 0},
    {"custom_id": "openai", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": HELLO}},
    {"custom_id": "responses", "method": "POST", "url": "/v1/responses", "body": {"input": "Hi"}},
    {"id": "last", "prompt": "in Paris", "stop": ["\n"], "seed": 1},
]


def write_facts(path, facts):
    """One subject a line."""
    kept = {s: sorted(f for f in own if not re.search(UNDOCUMENTED.get(s, "^$"), f)) for s, own in facts.items()}
    path.write_text("{\n" + ",\n".join(f"{json.dumps(s)}: {json.dumps(own)}" for s, own in kept.items()) + "\n}\n")


def main(target, scratch):
    write_facts(target / "python_api.json", surface.python_api())
    write_facts(target / "commands.json", surface.commands())
    write_facts(target / "http_api.json", surface.http_api(scratch))
    write_facts(target / "kernel_names.json", surface.kernel_names())
    write_facts(target / "kernel_plug_ins.json", surface.kernel_plug_ins(scratch, surface.kernel_names()))

    write_toy_model(scratch / "model")
    (target / "batch_input.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    run(*BATCH, "--input", target / "batch_input.jsonl", "--output", target / "batch_results.jsonl")
    # As a kill leaves it: results in the order in which they ended, and half of another.
    lines = (target / "batch_results.jsonl").read_bytes().splitlines(keepends=True)
    (target / "batch_half_done.jsonl").write_bytes(lines[3] + lines[0] + lines[2] + lines[1][:90])
    run(*BENCH, "--json", "report.json")
    shutil.copy("report.json", target / "bench_report.json")

    onnx.save(block(), target / "model.onnx")
    run("onnx", "shard", target / "model.onnx", "-o", target / "cp.onnx", "--nb-rank", 2)
    run("onnx", "shard", target / "model.onnx", "-o", target / "tp.onnx", "--nb-rank", 2, "--parallelism", "TP")
    run("onnx", "hints", target / "model.onnx", "-o", target / "hints.json")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        main(folder, Path(temporary))
