"""Models as equations over specs: all that the compiler sees."""

from dataclasses import replace

from tokenloom.layers.attention import Attention
from tokenloom.layers.embedding import Embedding, Head
from tokenloom.layers.mlp import GatedMLP
from tokenloom.layers.norm import RMSNorm
from tokenloom.parallel.equations import Branch, Stage, Sum, from_attribute_order
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.placement import Call, Group, ModuleKind, ModuleSpec, Partial, Replicate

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
    return from_attribute_order([*stages, Stage("norm", RMSNorm.spec), Stage("head", Head.spec)])


def model_of(*terms):
    return (Stage("embedding", Embedding.spec), *terms, Stage("norm", RMSNorm.spec), Stage("head", Head.spec))


def norm(name):
    return Stage(name, RMSNorm.spec)


def parallel_block(name, mlp=DENSE):
    branches = ((Stage(f"{name}.attention", Attention.spec),), (Stage(f"{name}.mlp", mlp),))
    return Branch((norm(f"{name}.norm"), Sum(branches)))


EVERY_FORM = model_of(
    norm("embedding_norm"),
    Branch((Stage("0.attention", replace(Attention.spec, two_stages=True)), norm("0.post_norm"))),
    Branch((norm("0.pre_norm"), Stage("0.mlp", DENSE)), scale=0.5),
    parallel_block("1", PLAIN_DENSE),
    Branch(
        (
            Sum(
                (
                    (norm("2.dense_norm"), Stage("2.mlp", DENSE), norm("2.after_dense")),
                    (Stage("2.experts", experts()),),
                    (Stage("2.attention", Attention.spec),),
                )
            ),
            norm("2.post_norm"),
        )
    ),
    Stage("2.rescale", ModuleSpec()),
    Branch((norm("3.norm"), Stage("3.attention", Attention.spec))),
)


def layouts(most_ranks):
    for ranks in range(1, most_ranks + 1):
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
        for tensor_parallel in divisors:
            for dense in divisors:
                yield Layout(tensor_parallel, ranks // tensor_parallel, dense)
