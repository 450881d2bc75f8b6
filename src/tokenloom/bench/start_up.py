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
import json, sys
from tokenloom import LLM, SamplingParams, TokenloomError
try:
    with LLM(sys.argv[1], **json.loads(sys.argv[2])) as llm:
        llm.generate([{"prompt_token_ids": [1, 2, 3]}], SamplingParams(max_tokens=1))
        print("first token", flush=True)
except TokenloomError as error:
    print(error)
"""


def time_start(model: str, settings: dict[str, Any]) -> dict[str, float]:
    """Seconds with an empty kernel cache, and then with the cache that this first run left."""
    with tempfile.TemporaryDirectory() as cache:
        return {state: _launch(model, settings, cache) for state in ("cold", "warm")}


def _launch(model: str, settings: dict[str, Any], cache: str) -> float:
    command = [sys.executable, "-P", "-c", _PROGRAM, model, json.dumps(settings)]
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | {"TRITON_CACHE_DIR": cache}, stdout=subprocess.PIPE, text=True
    ) as run:
        assert run.stdout is not None
        line = run.stdout.readline().strip()
        seconds = time.perf_counter() - start
    if line != "first token":
        raise TokenloomError(line or "The program ended before its first token.")
    return seconds
