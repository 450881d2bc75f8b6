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
from tokenloom import SamplingParams, TokenloomError
from tokenloom.core.options import engine_options
from tokenloom.session.session import Request, command_session
try:
    with command_session(engine_options(sys.argv[1], **json.loads(sys.argv[2]))) as session:
        print("loaded", json.dumps(session.engine.info.start_up), flush=True)
        session.run([session.prepare(Request([[1, 2, 3]], SamplingParams(max_tokens=1)))])
        print("answered", flush=True)
except TokenloomError as error:
    print(error)
"""


def time_start(model: str, settings: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Each phase's seconds, with an empty kernel cache, and then with the cache that this first run left.

    The engine times its own phases. The rest of the time until it has loaded counts as imports.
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
            elapsed = time.perf_counter() - start
            if line.startswith("loaded {"):
                phases = {"imports": 0.0} | json.loads(line.removeprefix("loaded "))
                phases["imports"] += elapsed - sum(phases.values())
            elif line == "answered":
                phases["first token"] = elapsed - sum(phases.values())
            else:
                last_line = line
    if "first token" not in phases:
        raise TokenloomError(last_line or "The program ended before its first token.")
    return phases
