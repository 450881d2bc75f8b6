"""A plug-in that makes a Llama's ranks misbehave as the variable FAULT says: `name:rank`, and perhaps a path."""

import os
import time
from pathlib import Path

import msgspec

from tokenloom.core.errors import ConfigError
from tokenloom.engine.engine import Engine
from tokenloom.layers.mlp import GatedMLP
from tokenloom.models.llama import llama
from tokenloom.parallel.collectives import Communicator
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.runner.sampler import Sampler
from tokenloom.scheduler.scheduler import Scheduler


def wait_for_ever():
    time.sleep(3600)


def around(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *given, **named: wrapper(lambda: original(*given, **named), *given))

    return install


def install(fault, path=""):
    if fault == "plan":

        @around(Scheduler, "plan_step")
        def drop_a_token(plan_step, *_):
            plan = plan_step()
            plan.chunks = [chunk._replace(token_ids=chunk.token_ids[1:]) for chunk in plan.chunks]
            return plan

    elif fault == "tokens":

        @around(Sampler, "sample")
        def draw_the_neighbour(sample, *_):
            token_ids, logits = sample()
            return token_ids ^ 1, logits

    elif fault == "sums":
        around(Communicator, "all_reduce")(lambda all_reduce, *_: all_reduce() + 1)
    elif fault == "weights":
        around(GatedMLP, "forward")(lambda forward, *_: forward() * 0.9)
    elif fault == "refusal":

        @around(Engine, "control")
        def refuse(*_):
            raise ConfigError("Not on this rank.")

    elif fault == "slow command":
        around(Engine, "control")(lambda control, *_: time.sleep(float(path)) or control())
    elif fault == "gate":

        @around(ModelRunner, "forward")
        def hold_prompts_while_the_file_exists(forward, runner, plan, *_):
            while plan.chunks and Path(path).exists():
                time.sleep(0.01)
            return forward()


fault, rank, *rest = os.environ["FAULT"].split(":")
is_mine = msgspec.json.decode(os.environ["TOKENLOOM_RANK"])["rank"] == int(rank)
if is_mine:
    install(fault, *rest)


def family(site, config):
    if is_mine and fault == "start-up" and site.device.type != "meta":
        wait_for_ever()
    return llama(site, config)
