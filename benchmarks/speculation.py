"""What drafts gain and cost. The two engines take turns, and the median of each is reported.

python benchmarks/speculation.py tasks    SmolLM2 on the CPU, with and without ngram: a copy with edits, and prose
python benchmarks/speculation.py verify   Qwen3-8B's shape on a GPU: a step with four drafts against a plain one
"""

import statistics
import sys
import time

from tokenloom import LLM, SamplingParams
from tokenloom.bench.targets import InProcess
from tokenloom.bench.workloads import Workload, random_prompts
from tokenloom.core.options import DEFAULT_MODEL, engine_options
from tokenloom.session.session import Session, command_session

REPEATS = 7
PASSAGE = """\
The harbour of Kestrel Bay opens at six in the morning, when the first ferry leaves for the northern islands. Visitors \
buy their tickets at the green kiosk beside the fish market, and children under five travel free. The crossing takes \
about forty minutes in calm weather. On board there is a small cafe that sells coffee, tea and sandwiches. Bicycles \
may be taken on the lower deck, but they must be tied to the rail. In winter the last ferry returns at four in the \
afternoon, and in summer it returns at nine. Dogs are welcome if they are kept on a lead. When a storm is expected, \
the harbour master raises a red flag above the kiosk, and all crossings are cancelled until the flag comes down. \
Tickets for cancelled crossings can be used on any other day, or exchanged for money at the town hall."""
# So small a model edits nothing when asked, so it is forbidden some of the passage's words.
FORBIDDEN = [" forty", " coffee", " four", " nine", " red"]
TASKS = {
    "copy with edits": f"Original text:\n{PASSAGE}\n\nThe same text again:\n{PASSAGE[:54]}",
    "prose": "The history of the bicycle begins in the early nineteenth century, when",
}


def compare_tasks() -> None:
    with LLM(DEFAULT_MODEL, device="cpu") as plain:
        drafting = LLM(DEFAULT_MODEL, device="cpu", speculative_config={"method": "ngram"})
        for task, prompt in TASKS.items():
            params = SamplingParams(temperature=0.8, seed=0, max_tokens=150, ignore_eos=True)
            if task != "prose":
                params.temperature = 0
                params.logit_bias = {plain.get_tokenizer().encode(word)[0]: -100 for word in FORBIDDEN}
            seconds: dict[LLM, list[float]] = {plain: [], drafting: []}
            texts = set()
            for repeat in range(REPEATS):
                for llm, times in seconds.items():
                    start = time.perf_counter()
                    [result] = llm.generate({"prompt": prompt, "cache_salt": str(repeat)}, params, use_tqdm=False)
                    times.append(time.perf_counter() - start)
                    texts.add(result.outputs[0].text)
            without, with_drafts = map(statistics.median, seconds.values())
            print(f"{task}: {without:.2f} s plain, {with_drafts:.2f} s with ngram, {without / with_drafts:.2f}x")
            print(f"  the same text: {len(texts) == 1}; {min(texts)!r}")
        drafting.close()


def compare_steps() -> None:
    """Steps are timed, not tokens: what random weights accept means nothing."""
    settings = {"load_format": "dummy", "num_gpu_blocks_override": 1024, "max_num_seqs": 1}
    drafts = {"method": "ngram", "num_speculative_tokens": 4, "adaptive": False}
    with (
        command_session(engine_options("Qwen3-8B", **settings)) as plain,
        command_session(engine_options("Qwen3-8B", speculative_config=drafts, **settings)) as drafting,
    ):
        steps: dict[Session, list[float]] = {plain: [], drafting: []}
        for _ in range(REPEATS):
            for session, times in steps.items():
                [reply] = InProcess(session).run_turn(random_prompts(1, 384, 150_000), Workload(1, [384], 100))
                times.append((reply.arrivals[-1] - reply.arrivals[1]) / (len(reply.arrivals) - 2))
    without, with_drafts = (statistics.median(times) * 1e3 for times in steps.values())
    print(f"a plain step {without:.3f} ms, one with 4 drafts {with_drafts:.3f} ms, {with_drafts / without:.3f}x")


if __name__ == "__main__":
    {"tasks": compare_tasks, "verify": compare_steps}[sys.argv[1]]()
