"""The times of an update, of sleep and of waking, and the memory that sleep frees. It needs a GPU.

python -m benchmarks.training [MODEL]     by default Qwen3-8B's shape, with random weights
"""

import sys
import time
from collections.abc import Callable

import torch
import transformers

from tokenloom import LLM, SamplingParams
from tokenloom.loading.hub import locate


def timed(name: str, call: Callable[[], object]) -> None:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    print(f"{name}: {time.perf_counter() - start:.2f} s")


def used_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def main(model: str = "Qwen3-8B") -> None:
    config = transformers.AutoConfig.from_pretrained(locate(model, presets=True))
    with torch.device("cuda"):
        trained = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.cuda.empty_cache()
    of_trainer = used_bytes()
    with LLM(model, load_format="dummy", skip_tokenizer_init=True, enable_sleep_mode=True) as llm:
        for level in (1, 1, 2):  # the first also pins its host memory
            llm.generate([[1, 2, 3]], SamplingParams(max_tokens=8))
            awake = used_bytes() - of_trainer
            timed(f"sleep at level {level}", lambda level=level: llm.sleep(level))
            print(f"  it frees {1 - (used_bytes() - of_trainer) / awake:.1%} of {awake / 2**30:.1f} GiB")
            timed("waking", llm.wake_up)
            timed("an update from the card", lambda: llm.update_weights(trained.named_parameters()))


if __name__ == "__main__":
    main(*sys.argv[1:])
