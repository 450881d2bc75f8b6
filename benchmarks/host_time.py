"""The scheduler's time for one decode step, by batch, context and the size of the prefix cache. It needs no model.

The rest of a step's host work reads only slots and new tokens.
"""

import random
import time

from tokenloom.core.protocol import EngineRequest
from tokenloom.scheduler.paging import Paging
from tokenloom.scheduler.scheduler import Scheduler, SchedulerConfig
from tokenloom.scheduler.step_plan import StepOutput

STEPS = 512


def step(scheduler: Scheduler) -> None:
    plan = scheduler.plan_step()
    scheduler.commit(plan, StepOutput([[1]] * len(plan.sample_rows)))


def microseconds(batch: int, context: int, cached_pages: int) -> float:
    pages = cached_pages + batch * (context + 2 * STEPS) // 16
    scheduler = Scheduler(SchedulerConfig(pages, max_num_seqs=batch, max_num_batched_tokens=2**30, paging=Paging(16)))

    def add(name: str, tokens: int, replies: int) -> None:
        prompt = random.choices(range(100_000), k=tokens)
        scheduler.add(EngineRequest(id=name, prompt_token_ids=prompt, max_tokens=replies))

    add("cached", 16 * cached_pages + 1, 1)
    step(scheduler)
    for request in range(batch):
        add(str(request), context, STEPS + 2)
    step(scheduler)
    start = time.thread_time()  # the process's would count the threads that NumPy spins after its import
    for _ in range(STEPS):
        step(scheduler)
    return (time.thread_time() - start) / STEPS * 1e6


if __name__ == "__main__":
    for case in ((1, 128, 0), (32, 128, 0), (32, 100_000, 0), (32, 128, 200_000), (128, 128, 0)):
        print("batch {}, context {}, {} cached pages: {:.0f} µs".format(*case, microseconds(*case)))
