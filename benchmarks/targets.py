"""The workloads of docs/performance.md on dummy weights, with one engine for each model.

python benchmarks/targets.py FOLDER [NAME ...]    writes a report for each name into the folder

It measures what `tokenloom bench` does, and also how a long prompt treats the requests beside it.
"""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

from tokenloom import SamplingParams
from tokenloom.bench.benchmark import Benchmark
from tokenloom.bench.report import write_report
from tokenloom.bench.targets import Server
from tokenloom.bench.workloads import Workload, random_prompts
from tokenloom.cli.bench import print_results
from tokenloom.core.options import engine_options
from tokenloom.session.admission import RequestBuilder
from tokenloom.session.session import command_session

ONE, MANY = Workload(1, [128], 512), Workload(128, [512], 256)
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
PREFILL = Workload(1, [8192], 1)
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
# By name: the preset, its flags, the repetitions and the workloads.
RUNS: dict[str, tuple[str, dict[str, Any], int, list[Workload]]] = {
    "8b": (
        "Qwen3-8B",
        {},
        3,
        [
            ONE,
            Workload(1, [128], 512, **SAMPLED),
            Workload(16, [128], 512),
            PREFILL,
            Workload(128, [512], 256, **SAMPLED),
            MANY,
        ],
    ),
    "1b": ("Llama-3.2-1B", {}, 3, [ONE]),
    "agentic": (
        "Llama-3.1-8B",
        {},
        1,
        [Workload(4, [50_000, 800, 800, 800], 500), Workload(1, [50_000, *[100] * 8], 1)],
    ),
    "30b": ("Qwen3-30B-A3B", {}, 3, [ONE, MANY]),
    "fp8": ("Qwen3-8B", {"quantization": "fp8"}, 3, [ONE, PREFILL]),
    "block-fp8": ("Qwen3-8B", {"hf_overrides": BLOCK_FP8}, 3, [PREFILL]),
    "gpt-oss": ("gpt-oss-20b", {}, 3, [ONE, PREFILL, MANY]),
    "moonlight": ("Moonlight-16B-A3B", {}, 3, [ONE]),
    "qwen3.5": ("Qwen3.5-35B-A3B", {}, 3, [ONE]),
}


def run(name: str, folder: Path) -> None:
    model, flags, repeats, workloads = RUNS[name]
    settings = {"load_format": "dummy"} | flags
    benchmark = Benchmark(model, settings, repeats)
    benchmark.run_in_process(workloads, trace=None)
    report(name, model, flags, benchmark, folder)


def run_over_http(folder: Path, model: str = "Qwen3-8B", workload: Workload = MANY) -> None:
    """With a made-up tokeniser as large as the model's, so that every token becomes text."""
    settings = {"load_format": "dummy"}
    benchmark = Benchmark(model, settings, repeats=3)
    tokenizer = Tokenizer(models.BPE({f"Ġw{index}": index for index in range(152_000)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as files:
        tokenizer.save(f"{files}/tokenizer.json")
        flags = ["--load-format", "dummy", "--tokenizer", files, "--port", "0"]
        command = [sys.executable, "-m", "tokenloom", "serve", model, *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            url = next(line.split()[-1] for line in server.stdout or () if "Serving" in line)
            with ThreadPoolExecutor(1) as pool:
                pool.submit(server.communicate)  # a log that nobody reads would fill the pipe, and stall the server
                try:
                    benchmark.run(Server(url, model, api_key=None), [workload])
                finally:
                    server.terminate()
    report("http", model, {}, benchmark, folder)


def report(name: str, model: str, flags: dict[str, Any], benchmark: Benchmark, folder: Path) -> None:
    print(f"\n{model} {flags or ''}: {benchmark.results.ceilings}")
    print_results(benchmark.results, folder)
    content = {"model": model, "settings": flags, "weight_format": benchmark.weight_format} | vars(benchmark.results)
    write_report(folder / f"{name}.json", "bench", benchmark.device, **content)


def disturb_streams(model: str = "Llama-3.1-8B", long_tokens: int = 50_000) -> None:
    """Four streams run; then a long prompt comes, and a short one after every third step until it is read."""
    with command_session(engine_options(model, load_format="dummy")) as session:
        engine = session.engine
        sent, arrivals = {}, defaultdict(list)

        def send(name: str, tokens: int, replies: int) -> None:
            [prompt] = random_prompts(1, tokens, engine.info.vocab_size)
            [request] = RequestBuilder(SamplingParams(max_tokens=replies, ignore_eos=True), engine.info).build(
                name, prompt
            )
            sent[request.id] = time.perf_counter()
            engine.submit(request)

        for stream in range(4):
            send(f"stream {stream}", 128, 2000)
        steps = 0
        while steps < 20 or len(arrivals) < len(sent):
            steps += 1
            if steps == 20:
                send("long", long_tokens, 1)
            elif steps > 20 and steps % 3 == 0 and "long/0" not in arrivals:
                send(f"short {steps}", 100, 1)
            for event in engine.poll():
                arrivals[event.request_id].append(time.perf_counter())
    wait = max(b - a for name, times in arrivals.items() if "stream" in name for a, b in pairwise(times))
    first = {name: times[0] - sent[name] for name, times in arrivals.items()}
    short = [seconds for name, seconds in first.items() if "short" in name]
    print(
        f"\nBeside a prompt of {long_tokens} tokens, read in {first['long/0']:.2f} s: streams wait {wait * 1e3:.0f} ms "
        f"at most, and {len(short)} short prompts get their token in {max(short) * 1e3:.0f} ms at most."
    )


def main(folder: Path, names: list[str]) -> None:
    for name in names or [*RUNS, "http", "streams"]:
        if name == "http":
            run_over_http(folder)
        elif name == "streams":
            disturb_streams()
        else:
            run(name, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
