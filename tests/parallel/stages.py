"""Models as lists of specs: all that the compiler sees."""

from dataclasses import replace

from tokenloom.layers.attention import Attention
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate
from tokenloom.parallel.plan import Stage

DENSE = GatedMLP.spec
PLAIN_DENSE = replace(DENSE, call=Call.HIDDEN)


def experts(exchanged_rows=1.0):
    return ModuleSpec(
        kind=ModuleKind.MOE,
        input_placement=Replicate(Group.MOE),
        output_placement=Partial(Group.MOE),
        call=Call.FUSED,
        exchanged_rows=exchanged_rows,
    )


def decoder(*mlps):
    stages = [Stage("embedding", Embedding.spec)]
    for layer, mlp in enumerate(mlps):
        parts = {"first_norm": RMSNorm.spec, "attention": Attention.spec, "second_norm": RMSNorm.spec, "mlp": mlp}
        stages += [Stage(f"{layer}.{name}", spec) for name, spec in parts.items()]
    return [*stages, Stage("norm", RMSNorm.spec), Stage("head", Head.spec)]


def layouts(most_ranks):
    for ranks in range(1, most_ranks + 1):
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        for tensor_parallel in divisors:
            for dense in divisors:
                yield Layout(tensor_parallel, ranks // tensor_parallel, dense)
