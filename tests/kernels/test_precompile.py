import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

# One process plays both the tuner and a compiling process that has met other kernels, and so has another hash.
PROGRAM = """
import torch, triton
from triton.runtime.jit import JITFunction
from tests.kernels.compile_all import compile_instead_of_launching
from tokenloom.kernels.gpu import norm, precompile

run, hits, kernel = JITFunction.run, [], norm._add_rms_norm
compile_instead_of_launching(90, [])
JITFunction.run = lambda self, *args, grid, warmup, **kwargs: run(self, *args, grid=grid, warmup=True, **kwargs)
triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
launch, own_hash = lambda: norm.add_rms_norm(torch.ones(1, 8), torch.ones(8), 1.0), kernel.cache_key

with precompile.recording() as missing:
    launch()
kernel.hash = "another"
precompile._compile(*missing)
kernel.hash = own_hash
kernel.device_caches.clear()
launch()
print(hits)
"""


def test_the_tuner_finds_what_a_process_with_another_hash_compiled_for_it(tmp_path):
    environ = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environ |= {"TRITON_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environ, capture_output=True, text=True)
    assert done.stdout == "[False, True]\n", done.stderr[-3000:]
