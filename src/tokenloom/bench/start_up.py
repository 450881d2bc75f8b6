"""The time from launching a program to its first token."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from tokenloom.core.errors import TokenloomError

_PROGRAM = """
import json, logging, sys
from tokenloom import LLM, SamplingParams, TokenloomError
phases = logging.getLogger("tokenloom.engine.build.phases")
phases.setLevel(logging.DEBUG)
phases.addFilter(lambda record: print("ended", record.msg, flush=True))
try:
    with LLM(sys.argv[1], **json.loads(sys.argv[2])) as llm:
        llm.generate([{"prompt_token_ids": [1, 2, 3]}], SamplingParams(max_tokens=1))
        print("ended first token", flush=True)
except TokenloomError as error:
    print(error)
"""


def time_start(model: str, settings: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Each phase's seconds, with an empty kernel cache, and then with the cache that this first run left.

    Ranks in other processes report no phases, so there all counts as the first token's.
    """
    with tempfile.TemporaryDirectory() as cache:
        return {state: _launch(model, settings, cache) for state in ("cold", "warm")}


def _launch(model: str, settings: dict[str, Any], cache: str) -> dict[str, float]:
    command = [sys.executable, "-P", "-c", _PROGRAM, model, json.dumps(settings)]
    phases: dict[str, float] = {}
    last_line, start = "", time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | {"TRITON_CACHE_DIR": cache}, stdout=subprocess.PIPE, text=True
    ) as run:
        for line in map(str.strip, run.stdout or ()):
            if line.startswith("ended "):
                phases[line.removeprefix("ended ")] = time.perf_counter() - start - sum(phases.values())
            else:
                last_line = line
    if "first token" not in phases:
        raise TokenloomError(last_line or "The program ended before its first token.")
    return phases
