"""Reading a model's equations from its modules, and running them on one rank. test_ranks.py has several."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from tokenloom import modeling as tl
from tokenloom.core.errors import ModelError
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.launch import RankInfo
from tokenloom.parallel.layout import Layout
from tokenloom.parallel.plan import AddNorm, Run
from tokenloom.parallel.reader import equations_of
from tokenloom.parallel.world import World

IDS = torch.arange(6.0).view(2, 3)
BATCH = tl.Batch(IDS, (), (), [2])


class Affine(nn.Module):
    """Works in place, so that an input which something else still needs would show."""

    spec = tl.ModuleSpec()

    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x.mul_(self.factor).add_(1)


class Norm(nn.Module):
    spec = tl.ModuleSpec(kind=tl.ModuleKind.NORM)

    def forward(self, x, residual=None):
        return (x if residual is None else residual.add_(x)).sin()


class Embedding(Affine):
    def forward(self, x):
        return x.clone()


def block(equations=None, **attributes):
    made = type("Block", (nn.Module,), {"equations": equations} if equations else {})()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def model_of(*layers):
    return block(embedding=Embedding(), layers=nn.ModuleList(layers), norm=Norm(), head=Affine())


def executor_of(model, captures=()):
    return Executor(compile_plan(equations_of(model), Layout(), captures), model, World(RankInfo()), 3, torch.float32)


def test_every_form_computes_its_equations_and_any_layers_result_can_be_captured():
    first = block(
        lambda self: [
            self.n1,
            tl.Residual(body=tl.Parallel(self.a, [self.b, self.n2], self.c), post_norm=self.n3, scale=0.5),
            self.d,
        ],
        **{name: Affine(factor) for name, factor in zip("abcd", (2, 3, 5, 7), strict=True)},
        **{name: Norm() for name in ("n1", "n2", "n3")},
    )
    second = block(lambda self: [self.inner, tl.Parallel(self.a, self.b)], a=Affine(2), b=Affine(3))
    second.inner = block(norm=Norm(), mlp=Affine(5))
    executor = executor_of(model_of(first, second), ["layers.0", "layers.1.inner"])
    hidden, aux = executor.body(BATCH)

    x = IDS.sin()
    x = x + 0.5 * (2 * x + 1 + (3 * x + 1).sin() + 5 * x + 1).sin()
    x = after_first = 7 * x + 1
    x = after_inner = x + 5 * x.sin() + 1
    x = 2 * x + 1 + 3 * x + 1
    torch.testing.assert_close([hidden, *aux], [x, after_first, after_inner])
    torch.testing.assert_close(executor.head(hidden[1:], BATCH), 2 * x[1:].sin() + 1)


def test_attribute_order_is_the_pre_norm_block():
    def parts():
        return {"n1": Norm(), "a": Affine(), "n2": Norm(), "b": Affine()}

    stated = block(lambda self: [tl.Residual(self.n1, self.a), tl.Residual(self.n2, self.b)], **parts())
    assert equations_of(model_of(stated)) == equations_of(model_of(block(**parts())))


class OwnForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), Affine()

    def forward(self, x):
        return self.norm(self.mlp(x))


def hooked():
    module = Affine()
    module.register_forward_hook(lambda *_: None)
    return block(norm=Norm(), mlp=module)


def stated(equations, **attributes):
    return block(equations, norm=Norm(), mlp=Affine(), **attributes)


def shorthand(**attributes):
    return block(norm=Norm(), mlp=Affine(), **attributes)


def plain(self):
    return tl.Residual(self.norm, self.mlp)


REFUSED = {
    r"layers\.0 \(OwnForward\) has a forward of its own": lambda: [OwnForward()],
    r"layers\.0 \(Block\) has a forward of its own": lambda: [shorthand(forward=lambda x: x)],
    r"layers\.0\.mlp \(Affine\) has a forward hook": lambda: [hooked()],
    r"layers\.0\.act \(ReLU\) has no ModuleSpec": lambda: [shorthand(act=nn.ReLU())],
    r"layers\.0\.norm \(Norm\) stands twice": lambda: [shorthand()] * 2,
    r"layers\.0\.after is a norm with no module after it": lambda: [shorthand(after=Norm())],
    r"layers\.0\.extra \(Affine\) is in no equation": lambda: [stated(plain, extra=Affine())],
    r"layers\.0\.listed \(Affine\) is in no equation": lambda: [shorthand(listed=[Affine()])],
    r"parameter layers\.0\.gain belongs to no module": lambda: [shorthand(gain=nn.Parameter(torch.ones(1)))],
    r"layers\.0\.steps would be ignored": lambda: [shorthand(steps=[tl.Residual(body=Affine())])],
    r"has a ModuleSpec, so its `equations` would be ignored": lambda: [stated(plain, spec=tl.ModuleSpec())],
    r"Affine that is not one of its attributes": lambda: [stated(lambda self: [plain(self), Affine()])],
    r"states None, which is not a module": lambda: [stated(lambda self: None)],
    r"a Residual with no body": lambda: [stated(lambda self: tl.Residual(self.norm, post_norm=self.mlp))],
    r"scale is not a finite number": lambda: [stated(lambda self: replace(plain(self), scale=torch.ones(1)))],
    r"a Parallel with an empty branch": lambda: [stated(lambda self: tl.Parallel([self.norm, self.mlp], []))],
    r"a residual branch inside a Residual": lambda: [stated(lambda self: tl.Residual(body=plain(self)))],
}


@pytest.mark.parametrize("problem", REFUSED)
def test_what_a_plan_would_ignore_is_refused_by_name(problem):
    with pytest.raises(ModelError, match=problem):
        equations_of(model_of(*REFUSED[problem]()))


def test_a_block_may_name_a_parameter_that_one_of_its_modules_uses():
    layer = shorthand(gain=nn.Parameter(torch.ones(1)))
    layer.mlp.gains = [layer.gain]
    assert equations_of(model_of(layer)) == equations_of(model_of(shorthand()))


def test_only_the_forward_that_a_spec_was_written_for_keeps_its_promises():
    def bare(cls):
        module = cls.__new__(cls)
        nn.Module.__init__(module)
        return module

    class SameForward(tl.GatedMLP):
        pass

    class OtherForward(tl.GatedMLP):
        def forward(self, x, batch, norm, residual): ...

    class CopiedSpec(Affine):
        spec = replace(tl.Attention.spec, call=tl.Call.WITH_BATCH)

    class TakesBatch(Affine):
        spec = tl.ModuleSpec(call=tl.Call.WITH_BATCH)

    class Promises(Affine):
        spec = tl.ModuleSpec(call=tl.Call.WITH_BATCH, piecewise_safe=True)

    class OtherNorm(tl.RMSNorm):
        def forward(self, x, residual): ...

    mlps = tl.GatedMLP, SameForward, OtherForward, CopiedSpec, TakesBatch, Promises, Affine
    safe = [cls for cls in mlps if executor_of(model_of(block(norm=Norm(), mlp=bare(cls)))).runs_in_piecewise_graphs]
    assert safe == [tl.GatedMLP, SameForward, Promises, Affine]

    ours, other = (executor_of(model_of(block(n=bare(cls), m=bare(tl.GatedMLP)))) for cls in (tl.RMSNorm, OtherNorm))
    assert Run("layers.0.m", norm="layers.0.n", adds=True) in ours.plan.body
    assert AddNorm("layers.0.n", adds=False) in other.plan.body


def test_a_module_that_promises_to_write_its_cache_alone_needs_the_method():
    class Promises(Affine):
        spec = tl.ModuleSpec(call=tl.Call.FUSED, writes_cache_alone=True)

    with pytest.raises(ModelError, match=r"layers\.0\.attention \(Promises\) .* has no `write_cache`"):
        executor_of(model_of(block(norm=Norm(), attention=Promises())))


def test_each_layer_has_a_range_in_a_profile():
    executor = executor_of(model_of(shorthand(), shorthand()))
    with torch.profiler.profile() as profile:
        executor.body(BATCH)
    ranges = {event.name: event for event in profile.events() if event.is_user_annotation}
    for layer in ("layers.0", "layers.1"):
        assert [child.name for child in ranges[layer].cpu_children].count("aten::sin") == 1
