"""Compiles every Triton kernel for a card that is not there: python compile_all.py CAPABILITY [--once] [OP ...]

Each kernel is called as the engine calls it, on a stand-in driver, so the compiler sees the real specialisations.
"""

import argparse
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tokenloom.kernels.catalog import OPS
from tokenloom.kernels.gpu import launch
from tokenloom.kernels.op import Platform, Random
from tokenloom.kernels.registry import Registry

CARDS = {
    80: launch.Card(108, 163 * 1024, 8),
    86: launch.Card(82, 99 * 1024, 8),
    89: launch.Card(128, 99 * 1024, 8),
    90: launch.Card(132, 227 * 1024, 9),
    100: launch.Card(148, 227 * 1024, 10),
    120: launch.Card(170, 99 * 1024, 12),
}


def compile_instead_of_launching(capability, compiled, once=False):
    """With `once`, a function's first variant for each format of weights stands for the others."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    launch.card_of = lambda device: CARDS[capability]
    run, first_variants = JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        key = self.fn, kwargs.get("FORMAT")
        if once and key in first_variants:
            kernel = first_variants[key]
        else:
            kernel = first_variants[key] = run(self, *args, grid=grid, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= CARDS[capability].shared_memory, (kernel.name, kernel.metadata.shared)
        compiled.append(kernel)

    JITFunction.run = compile_only


def registry_for(capability):
    card = CARDS[capability]
    traits = {"multiprocessors": card.multiprocessors, "shared_memory": card.shared_memory}
    return Registry(Platform("cuda", divmod(capability, 10), has_triton=True, **traits))


def main(capability, once, names):
    compiled = []
    compile_instead_of_launching(capability, compiled, once)
    registry = registry_for(capability)
    for op in (OPS[name] for name in names or OPS):
        for kernel in (kernel for kernel in registry.kernels(op) if kernel.needs_triton):
            cases = [replace(case, dtype=torch.bfloat16) for case in op.checks]
            cases = [case for case in cases if registry.refusal(kernel, case) is None]
            compiled.clear()
            for case in cases[:-3:-1] if once else cases:
                registry.fit(op, kernel, case).function(**op.inputs(case, Random(torch.device("cpu"))))
            assert compiled or not cases, f"{op.name} {kernel.name} launched nothing"
            print(op.name, kernel.name, "compiled" if cases else "refused", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int, choices=CARDS)
    parser.add_argument("--once", action="store_true", help="one variant of each function for each format")
    parser.add_argument("names", nargs="*")
    main(**vars(parser.parse_intermixed_args()))
