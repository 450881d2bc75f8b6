"""Every op, by name: those that the files in `ops/` define."""

import importlib
import pkgutil
from typing import Any

from tokenloom.kernels import ops
from tokenloom.kernels.op import Op

OPS: dict[str, Op[Any]] = {
    op.name: op
    for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
    for op in vars(importlib.import_module(module.name)).values()
    if isinstance(op, Op)
}
