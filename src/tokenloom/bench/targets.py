"""What a workload can run against: our own engine, any OpenAI-compatible server, or transformers."""

import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException
from typing import Any

import msgspec
import torch

from tokenloom.bench.workloads import TimedReply, Workload
from tokenloom.core.errors import TokenloomError
from tokenloom.core.options import EngineOptions
from tokenloom.core.sampling_params import SamplingParams
from tokenloom.loading.config_fields import transformers_config
from tokenloom.loading.description import ModelDescription
from tokenloom.session.reply import Reply
from tokenloom.session.session import Request, Session
from tokenloom.text.detokenizer import Delta


def sampling_for(workload: Workload) -> SamplingParams:
    return SamplingParams(
        temperature=workload.temperature,
        top_p=workload.top_p,
        top_k=0,
        repetition_penalty=1.0,
        max_tokens=workload.output_tokens,
        ignore_eos=True,
    )


class InProcess:
    """Generates through a session, as `LLM` does, and notes when each delivery of tokens comes."""

    name = "tokenloom"

    def __init__(self, session: Session) -> None:
        self._session = session

    def run_turn(self, prompts: list[list[int]], workload: Workload) -> list[TimedReply]:
        arrivals: list[list[float]] = [[] for _ in prompts]
        start = time.perf_counter()

        def note(reply: Reply, delta: Delta) -> None:
            arrivals[reply.index].append(time.perf_counter() - start)

        replies = self._session.prepare(Request(prompts, sampling_for(workload)))
        self._session.run([replies], note)
        return [TimedReply(reply.token_ids, arrivals[reply.index], reply.num_cached_tokens) for reply in replies]


class Server:
    """Streams /v1/completions, one thread a user. Prompts travel as token ids, so every server gets the same work."""

    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise TokenloomError(f"--url must begin with http:// or https://, and {url} does not.")
        self.name = url
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        with self._open("/models") as response:
            served = [entry["id"] for entry in json.load(response)["data"]]
        self._model = model if model in served or not served else served[0]

    def run_turn(self, prompts: list[list[int]], workload: Workload) -> list[TimedReply]:
        start = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self._stream(prompt, workload, start), prompts))

    def _stream(self, prompt: list[int], workload: Workload, start: float) -> TimedReply:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": workload.output_tokens,
            "temperature": workload.temperature,
            "top_p": workload.top_p,
            "ignore_eos": True,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reply = TimedReply([], [])
        usage: dict[str, Any] = {}
        with self._open("/completions", body) as response:
            for line in response:
                if line.startswith(b"data:") and b"[DONE]" not in line[:14]:
                    event = msgspec.json.decode(line[5:])
                    if "error" in event:
                        raise TokenloomError(f"{self.name} failed in mid-stream: {event['error']}")
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or ():
                        if choice.get("token_ids") or choice.get("text"):
                            reply.arrivals.append(time.perf_counter() - start)
                            reply.token_ids += choice.get("token_ids") or ()
        count = usage.get("completion_tokens", len(reply.arrivals))
        if count != workload.output_tokens or not reply.arrivals:
            raise TokenloomError(
                f"{self.name} sent {count} of {workload.output_tokens} tokens: it must honour ignore_eos."
            )
        reply.token_ids = reply.token_ids or prompt[:1] * count  # a server that returns no ids
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return reply

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """Also answers for what goes wrong while the response is read."""
        url, response = self._base + path, None
        try:
            request = urllib.request.Request(url, msgspec.json.encode(body) if body else None, self._headers)
            with urllib.request.urlopen(request, timeout=3600) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise TokenloomError(
                f"{url} answered {error.code}: {error.read().decode(errors='replace')[:300]}"
            ) from None
        except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
            if response is None:
                raise TokenloomError(f"{url} cannot be reached: {getattr(error, 'reason', error)}.") from None
            raise TokenloomError(f"{url} broke off, or does not answer as OpenAI's API does: {error!r}.") from None


class Transformers:
    """`generate` with its default cache and attention, on the same weights or shape."""

    name = "transformers"

    def __init__(self, options: EngineOptions, description: ModelDescription, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM

        dtype = description.dtype(options.dtype, device.type)
        config = transformers_config(description.raw, description.name)
        if options.load_format == "dummy":
            with device:
                model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        else:
            model = AutoModelForCausalLM.from_pretrained(
                os.path.expanduser(options.model),  # noqa: PTH111
                config=config,
                revision=options.revision,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
            )
        self._model = model.to(device).eval()
        self._model.generation_config.eos_token_id = None
        self._arrivals: list[float] = []

    def run_turn(self, prompts: list[list[int]], workload: Workload) -> list[TimedReply]:
        start = time.perf_counter()
        self._arrivals = []
        ids = torch.tensor(prompts, device=self._model.device)
        draws = (
            {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0} if workload.temperature else {}
        )
        output = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=workload.output_tokens,
            do_sample=bool(draws),
            pad_token_id=0,
            streamer=self,
            **draws,
        )
        arrivals = [moment - start for moment in self._arrivals[1:]]  # the first delivery is the prompt
        return [TimedReply(row, arrivals) for row in output[:, ids.shape[1] :].tolist()]

    def put(self, token_ids: torch.Tensor) -> None:
        self._arrivals.append(time.perf_counter())

    def end(self) -> None:
        """Part of transformers' streamer interface, like `put`."""
