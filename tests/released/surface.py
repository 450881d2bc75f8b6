"""Describes the public surface as facts, so that today's can be compared with a release's.

Each function returns sets of facts by subject. Most facts are offers, and one that a release made must stay true.
Those that begin with "needs" are demands on the user's program, and a released subject may gain none.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import sys
import typing
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import typer

from tests import plugins
from tests.models import tiny as latent_and_hybrid
from tests.moe import tiny as with_experts
from tests.oracle import TINY, generate, load, random_prompts
from tests.server.served_process import DUMMY, served
from tests.text.toy_model import write_toy_model
from tokenloom.bench.kernel_check import check_kernel
from tokenloom.cli.main import app
from tokenloom.core.options import EngineOptions, SpeculativeConfig
from tokenloom.kernels import Kernel
from tokenloom.kernels.catalog import OPS

HERE = Path(__file__).parent
RELEASE = HERE / "0.1.0"
MODULES = ["tokenloom", "tokenloom.moe", "tokenloom.kernels", "tokenloom.modeling", "tokenloom.onnx"]
# These are handed to the user, who never makes one.
NEVER_CONSTRUCTED = {"Site", "ShardReport", "Verification"}


def broken_promises(released, today):
    """What a program that was written against the release would miss."""
    broken = []
    for subject, facts in released.items():
        if subject not in today:
            broken.append(f"{subject} is gone")
            continue
        then, now = set(facts), set(today[subject])
        broken += [f"{subject} no longer {fact}" for fact in then - now if not fact.startswith("needs")]
        broken += [f"{subject} now {fact}" for fact in now - then if fact.startswith("needs")]
    return sorted(broken)


def assert_kept(released, today):
    broken = broken_promises(released, today)
    assert not broken, "\n".join(broken)


def released(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def _signature(function):
    facts = set()
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        name, kind, default = parameter.name, parameter.kind, parameter.default
        if kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            facts.add(f"takes {kind.description} arguments")
            continue
        facts.add(f"takes {name}" if kind == parameter.KEYWORD_ONLY else f"takes {name} at {index}")
        if default is parameter.empty:
            facts.add(f"needs {name}")
        else:
            facts.add(f"defaults {name} to {getattr(default, '__name__', None) or default!r}")
    return facts


def python_api():
    surface = {}
    for module in map(importlib.import_module, MODULES):
        surface[module.__name__] = {f"exports {name}" for name in module.__all__}
        for name in module.__all__:
            value, subject = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, enum.EnumType):
                surface[subject] = {f"has {member}" for member in value.__members__}
            elif isinstance(value, type) and issubclass(value, Exception):
                surface[subject] = {f"is a {base.__name__}" for base in value.__mro__[1:]}
            elif name in NEVER_CONSTRUCTED:
                surface[subject] = {f"has {attribute}" for attribute in _attributes(value)}
            elif callable(value) and not typing.is_typeddict(value):
                surface[subject] = _signature(value)
    llm = importlib.import_module("tokenloom").LLM
    for name in ("generate", "chat", "get_tokenizer", "close", "__enter__", "__exit__"):
        surface[f"tokenloom.LLM.{name}"] = _signature(getattr(llm, name))
    surface["LLM's keywords"] = _signature(EngineOptions)
    surface["speculative_config"] = _signature(SpeculativeConfig)
    return surface


def _attributes(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {name for name in (*fields, *dir(kind)) if not name.startswith("_")}


def commands(command=None, name="tokenloom"):
    command = command or typer.main.get_command(app)
    facts, positions = set(), 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            label, positions = f"argument {positions}", positions + 1
            facts.add(f"takes {label}")
        else:
            label = parameter.opts[0]
            form = "" if parameter.is_flag else " VALUE"
            facts |= {f"takes {flag}{form}" for flag in (*parameter.opts, *parameter.secondary_opts)}
            usage, _ = parameter.get_help_record(typer.Context(command)) or ("", "")
            choices = re.findall(r"\w+(?=\|)|(?<=\|)\w+", usage)
            facts |= {f"takes {label} {choice.lower()}" for choice in choices}
            facts |= {f"takes {label} repeatedly"} if parameter.multiple else set()
            facts |= {f"reads {label} from ${parameter.envvar}"} if parameter.envvar else set()
        if parameter.required:
            facts.add(f"needs {label}")
        elif parameter.default not in (None, False):
            facts.add(f"defaults {label} to {parameter.default}")
    surface = {name: facts}
    for word, subcommand in getattr(command, "commands", {}).items():
        surface |= commands(subcommand, f"{name} {word}")
    return surface


def shape_of(value, path=""):
    """The fields of a JSON value, at every depth, each with its type."""
    facts = {f"has {path}"} if path else set()
    if isinstance(value, dict):
        return facts.union(*(shape_of(inner, f"{path}.{key}") for key, inner in value.items()))
    if isinstance(value, list):
        return facts.union(*(shape_of(inner, f"{path}[]") for inner in value))
    kind = "number" if type(value) in (int, float) else type(value).__name__
    return facts if value is None else facts | {f"has {path}: {kind}"}


def _request_fields(schema, components, path="", depth=0):
    """The fields that an OpenAPI schema takes, by path, since the names of its components are not public."""
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    if depth > 8:
        return set()
    facts = {f"takes {path} = {value}" for value in schema.get("enum", ())}
    inner = [(option, path) for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()))]
    inner += [(schema["items"], f"{path}[]")] if isinstance(schema.get("items"), dict) else []
    for name, field in schema.get("properties", {}).items():
        facts.add(f"takes {path}.{name}")
        inner.append((field, f"{path}.{name}"))
    facts |= {f"needs .{name}" for name in schema.get("required", ())} if not path else set()
    return facts.union(*(_request_fields(field, components, at, depth + 1) for field, at in inner))


def http_api(folder):
    """From a real server: the routes, the fields that they take and answer with, and the metrics."""
    # Only " sunny" is ever said, so that the replies have one shape.
    model = write_toy_model(folder / "model")
    sunny = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["Ġsunny"]
    said = {"max_tokens": 2, "logit_bias": {sunny: 100}, "return_token_ids": True}
    hello = [{"role": "user", "content": "Hello"}]
    json_text = {"type": "json_schema", "schema": {"enum": ["sunny"]}}
    bodies = {
        "/v1/chat/completions": {"messages": hello, "logprobs": True, "top_logprobs": 1} | said,
        "/v1/completions": {"prompt": "Hello", "logprobs": 0} | said,
        "/v1/responses": {"input": "Hello", "text": {"format": json_text | {"name": "weather"}}},
        "/v1/messages": {"messages": hello, "max_tokens": 20, "output_config": {"format": json_text}},
        "/v1/messages/count_tokens": {"messages": hello},
        "/tokenize": {"prompt": "Hello"},
        "/detokenize": {"tokens": [sunny]},
    }
    surface = defaultdict(set)
    with served(model, folder, *DUMMY, "--served-model-name", "toy", "--reasoning-parser", "none") as server:

        def ask(method, path, body=None, route=None):
            response = server.http.request(method, path, json=body)
            surface[f"{method} {route or path}"].add(f"answers {response.status_code}")
            if "json" in response.headers.get("content-type", ""):
                surface[f"{method} {route or path}"] |= shape_of(response.json())
            return response

        answers = {path: ask("POST", path, body).raise_for_status().json() for path, body in bodies.items()}
        for path in bodies:
            ask("POST", path, dict.fromkeys(("messages", "prompt", "input", "tokens"), 0.5))
        for method in ("GET", "DELETE"):
            ask(method, f"/v1/responses/{answers['/v1/responses']['id']}", route="/v1/responses/ID")
        for path in ("/v1/models", "/v1/models/toy", "/health", "/docs"):
            ask("GET", path)
        document = server.http.get("/openapi.json").json()
        for path in bodies:
            schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            surface[f"POST {path}"] |= _request_fields(schema, document["components"]["schemas"])
        metrics = ask("GET", "/metrics").text
    for name, kind in re.findall(r"^# TYPE (tokenloom:\S+) (\w+)", metrics, re.MULTILINE):
        if not name.endswith("_created"):
            labels = re.findall(rf"^{name}{{(.*)}}", metrics, re.MULTILINE)
            surface[name] = {f"is a {kind}", *(f"has {label}" for label in re.findall(r'(\w+)="', ",".join(labels)))}
    return surface


def kernel_names():
    return {name: sorted(["torch", *(kernel.name for kernel in op.kernels)]) for name, op in OPS.items()}


# Between them these engines run every op but the activations, which a model has only as epilogues.
_DRAFTS = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}}
_ENGINES = [
    ("qwen3_moe", with_experts.FAMILIES["qwen3_moe"], {"quantization": "fp8"}),
    ("gpt_oss", with_experts.FAMILIES["gpt_oss"], {}),
    (*latent_and_hybrid.FAMILIES["deepseek_v3"], {"hf_overrides": {"kv_lora_rank": 128}}),
    (*latent_and_hybrid.FAMILIES["qwen3_next"], _DRAFTS),
]


def kernel_plug_ins(folder, ops):
    """Runs models on a plug-in kernel for each of the ops, and describes what those were given."""
    source = (HERE / "plug_ins" / "every_kernel.py").read_text()
    entry_points = {"tokenloom.kernels": {op: f"every_kernel:KERNEL_{op}" for op in ops}}
    with pytest.MonkeyPatch.context() as monkeypatch:
        plugins.install(folder / "site", monkeypatch, "every_kernel", source, entry_points)
        for model_type, config, settings in _ENGINES:
            (folder / "config.json").write_text(json.dumps({"model_type": model_type} | TINY | config))
            with load(folder, load_format="dummy", seed=0, **settings) as llm:
                generate(llm, random_prompts(130, 5), repetition_penalty=1.1, max_tokens=2)
                generate(llm, [[7] * 4], temperature=1.0, logit_bias={7: 100}, max_tokens=8)
        plug_in = sys.modules.pop("every_kernel")
    surface = {}
    for op in ops:
        facts = surface[op] = {"is called"} if plug_in.calls[op] else set()
        for arguments in plug_in.calls[op]:
            facts |= {f"needs to take {name} as {kind}" for name, x in arguments.items() if (kind := _kind(x))}
        for case in {*OPS[op].benchmarks, *plug_in.cases[op]}:
            sizes = [name for name in _attributes(type(case)) if type(getattr(case, name)) in (int, torch.dtype)]
            facts |= {f"has case.{name}" for name in sizes}
        case = dataclasses.replace(OPS[op].checks[0], dtype=torch.float32)
        if check_kernel(OPS[op], Kernel("theirs", getattr(plug_in, op)), case, torch.device("cpu")).passed:
            facts.add("passes `kernels check`")
    return surface


def _kind(value):
    """Tensors and numbers are described. The classes of other arguments are not public."""
    if isinstance(value, torch.Tensor):
        return f"a tensor of {value.ndim} axes in {value.dtype}"
    if value is None:
        return None
    return "a number" if isinstance(value, int | float) else "an object"
