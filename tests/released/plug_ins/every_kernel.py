"""A kernel plug-in for every op, with the arguments of release 0.1.0. Do not bring it up to date.

Each kernel notes what it is given, and has the op's reference do the work.
"""

from collections import defaultdict

from tokenloom.kernels import Kernel
from tokenloom.kernels.catalog import OPS

calls, cases = defaultdict(list), defaultdict(list)


def _run(op, arguments):
    calls[op].append(dict(arguments))
    return OPS[op].reference(*arguments.values())


def silu_and_mul(x, fp8_out=False):
    return _run("silu_and_mul", locals())


def swiglu(x, alpha, limit):
    return _run("swiglu", locals())


def rotate_and_cache(qkv, cache, rows, rotation):
    return _run("rotate_and_cache", locals())


def prefill_attention(q, cache, rows, scale, sinks=None):
    return _run("prefill_attention", locals())


def decode_attention(qkv, cache, rows, rotation, scale, sinks=None):
    return _run("decode_attention", locals())


def delta_prefill(mixed, gates, weights, history, memory, handover, spans, bounds):
    return _run("delta_prefill", locals())


def delta_decode(mixed, gates, weights, history, memory, handover):
    return _run("delta_decode", locals())


def delta_settle(mixed, gates, weights, history, memory, handover, counts):
    return _run("delta_settle", locals())


def grouped_linear(x, weight, bias, order, group_sizes, dtype, gate=None, running_totals=False):
    return _run("grouped_linear", locals())


def combine(rows, weights, ids, experts, residual=None):
    return _run("combine", locals())


def token_experts(x, experts, weights, ids, residual=None):
    return _run("token_experts", locals())


def head_linear(x, weight):
    return _run("head_linear", locals())


def cache_latents(q, latents, cache, rows, table, norm_weight, eps, interleaved):
    return _run("cache_latents", locals())


def absorbed_attention(q, q_rotary, cache, rows, scale):
    return _run("absorbed_attention", locals())


def expanded_attention(q, q_rotary, cache, up, contexts, scale):
    return _run("expanded_attention", locals())


def linear(x, weight, bias=None, norm_weight=None, eps=0.0, gated=False, multiplier=1.0, residual=None):
    return _run("linear", locals())


def add_rms_norm(x, weight, eps, residual=None):
    return _run("add_rms_norm", locals())


def output_gate(x, gate, norm_weight=None, eps=0.0):
    return _run("output_gate", locals())


def quantize_rows(x, format):
    return _run("quantize_rows", locals())


def quantized_linear(x, weight, bias=None, norm_weight=None, eps=0.0, gated=False, multiplier=1.0, residual=None):
    return _run("quantized_linear", locals())


def scaled_linear(x, weight, bias, dtype, gated=False, multiplier=1.0, residual=None):
    return _run("scaled_linear", locals())


def router_logits(x, weight, bias=None, norm_weight=None, eps=0.0):
    return _run("router_logits", locals())


def route(logits, routing, held, correction=None, live=None):
    return _run("route", locals())


def sort_by_expert(ids, experts, tally=None):
    return _run("sort_by_expert", locals())


def penalize(logits, slots, positions, penalties, allowed=None):
    return _run("penalize", locals())


def sample(logits, slots, positions, draws):
    return _run("sample", locals())


def __getattr__(name):
    """`KERNEL_linear` is the entry point for `linear`."""
    if not name.startswith("KERNEL_"):
        raise AttributeError(name)
    op = name.removeprefix("KERNEL_")

    def refuses(platform, case):
        assert (platform.device_type, platform.capability) == ("cpu", (0, 0))
        cases[op].append(case)
        return "leaves few tokens to quantized_linear" if op == "scaled_linear" and case.tokens < 64 else None

    return Kernel("theirs", f"{__name__}:{op}", priority=30, refuses=refuses, needs_triton=False)
