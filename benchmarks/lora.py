"""What adapters cost: users who take turns over a few adapters, against an engine without --enable-lora.

python benchmarks/lora.py [--model Qwen3-8B] [--users 32] [--adapters 4] [--rank 16]

Weights and adapters are random. The adapters change all seven matrices of every layer of a Llama-like model.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tokenloom import LLM, LoRARequest, SamplingParams
from tokenloom.bench.workloads import random_prompts
from tokenloom.loading import hub


class Workload(NamedTuple):
    model: str = "Qwen3-8B"
    users: int = 32
    adapters: int = 4
    rank: int = 16
    input_len: int = 512
    output_len: int = 256
    repeats: int = 3


class Speed(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float
    overall: float  # generated ones, over both phases


def write_adapter(folder: Path, model: str, rank: int) -> None:
    config = hub.read_config(model, hub.locate(model, presets=True))
    hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_size, config["num_key_value_heads"] * head_size
    shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in shapes.items()}
    shapes |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight": 0.01 * torch.randn(shape)
        for layer in range(config["num_hidden_layers"])
        for module, (rows, columns) in shapes.items()
        for factor, shape in (("A", (rank, columns)), ("B", (rows, rank)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))


def speed_of(llm: LLM, work: Workload, adapters: list[LoRARequest]) -> Speed:
    prompts = random_prompts(work.users, work.input_len, llm.session.engine.info.vocab_size)
    requests = [adapters[user % len(adapters)] for user in range(work.users)] if adapters else None

    def seconds(tokens: int) -> float:
        params, start = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True), time.perf_counter()
        results = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
        elapsed = time.perf_counter() - start
        assert all(len(result.outputs[0].token_ids) == tokens for result in results)
        return elapsed

    seconds(2)  # reads the adapters
    first, whole = (statistics.median(seconds(tokens) for _ in range(work.repeats)) for tokens in (1, work.output_len))
    a_user = work.input_len / first, (work.output_len - 1) / (whole - first), work.output_len / whole
    return Speed(*(work.users * speed for speed in a_user))


def measure(work: Workload) -> dict[str, Speed]:
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    torch.manual_seed(0)
    with LLM(work.model, **settings) as llm:
        speeds = {"base": speed_of(llm, work, [])}
    room = {"enable_lora": True, "max_loras": work.adapters, "max_lora_rank": work.rank}
    with tempfile.TemporaryDirectory() as folder, LLM(work.model, **settings, **room) as llm:
        adapters = [LoRARequest(str(at), at, Path(folder, str(at))) for at in range(1, 1 + work.adapters)]
        for adapter in adapters:
            write_adapter(Path(adapter.path), work.model, work.rank)
        return speeds | {"empty slots": speed_of(llm, work, []), "adapters": speed_of(llm, work, adapters)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in Workload._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    speeds = measure(Workload(**vars(parser.parse_args())))
    print(f"{'tokens/s':12}", *(f"{phase:>16}" for phase in Speed._fields))
    for name, speed in speeds.items():
        pairs = zip(speed, speeds["base"], strict=True)
        print(f"{name:12}", *(f"{own:10,.0f} {own / base:5.0%}" for own, base in pairs))
