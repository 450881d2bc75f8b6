"""A stream's time a token with -dp 2, alone and while the other group reads a long prompt.

python benchmarks/replica_isolation.py [MODEL] [--device cpu] [--prompt 2048]

On a CPU each rank needs a core of its own.
"""

import argparse
import random
import statistics
import time
from itertools import pairwise

from tokenloom import LLM
from tokenloom.core.options import DEFAULT_MODEL
from tokenloom.core.protocol import EngineClient, EngineRequest, Sampling

ROUNDS, SETTLING_TOKENS = 5, 4


def request(name: str, length: int, max_tokens: int) -> EngineRequest:
    prompt = random.Random(name).choices(range(100), k=length)
    return EngineRequest(id=name, prompt_token_ids=prompt, max_tokens=max_tokens, sampling=Sampling(temperature=0))


def stream(engine: EngineClient, name: str, beside: EngineRequest | None, tokens: int = 0) -> list[float]:
    """The gaps between a stream's tokens: until the other request ends or, without one, that many of them."""
    engine.submit(request(name, 16, engine.info.max_model_len - 16))
    arrivals: list[float] = []
    is_done = False
    while not is_done:
        for event in engine.poll():
            if event.request_id == name:
                arrivals.append(time.perf_counter())
                if len(arrivals) == SETTLING_TOKENS and beside is not None:
                    engine.submit(beside)  # the router gives it to the idle group
                is_done |= bool(event.finish_reason) or (beside is None and len(arrivals) >= SETTLING_TOKENS + tokens)
            is_done |= beside is not None and event.request_id == beside.id
    arrivals.append(time.perf_counter())  # a stream that stood still has one long gap
    engine.cancel(name)
    return [later - earlier for earlier, later in pairwise(arrivals)][SETTLING_TOKENS - 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--prompt", type=int, default=2048)
    arguments = parser.parse_args()
    settings = {"device": arguments.device, "load_format": arguments.load_format, "skip_tokenizer_init": True}
    alone, beside = [], []
    with LLM(arguments.model, data_parallel_size=2, **settings) as llm:
        engine = llm.session.engine
        for turn in range(ROUNDS):
            gaps = stream(engine, f"beside-{turn}", request(f"prompt-{turn}", arguments.prompt, 1))
            beside.append(sum(gaps) / max(1, len(gaps) - 1))
            gaps = stream(engine, f"alone-{turn}", None, max(8, len(gaps) - 1))
            alone.append(sum(gaps) / (len(gaps) - 1))
    quiet, loaded = statistics.median(alone), statistics.median(beside)
    print(f"{quiet * 1e3:.2f} ms a token alone, {loaded * 1e3:.2f} beside the prompt: {loaded / quiet - 1:+.1%}")


if __name__ == "__main__":
    main()
