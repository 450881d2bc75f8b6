"""Decides whether an engine takes pictures, and loads what they need. Whatever stands in the way, text still runs."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import msgspec
import torch

from tokenloom.core.errors import ModelError, NotEnoughMemoryError, one_line
from tokenloom.core.pictures import PictureInfo
from tokenloom.kernels.op import Platform
from tokenloom.kernels.registry import Registry
from tokenloom.layers.base import Site
from tokenloom.loading.config_files import ConfigFiles
from tokenloom.loading.description import ModelDescription
from tokenloom.loading.loader import open_weights
from tokenloom.loading.meta_model import site_for
from tokenloom.media.limits import max_pictures
from tokenloom.models.draft_model import DraftModel
from tokenloom.models.families import built_in_family
from tokenloom.models.seeing import Sight, with_pictures
from tokenloom.models.tower import Tower, has_tower
from tokenloom.parallel.compiler import compile_plan
from tokenloom.parallel.executor import Executor
from tokenloom.parallel.placement import Group
from tokenloom.parallel.reader import equations_of
from tokenloom.parallel.world import World
from tokenloom.runner import memory
from tokenloom.runner.devices import DeviceShare
from tokenloom.runner.model_runner import ModelRunner
from tokenloom.runner.picture_encoder import PictureEncoder
from tokenloom.runner.pictures import PictureSteps

logger = logging.getLogger(__name__)

_USUAL_STEP_TOKENS = 8192
_FEWEST_TOKENS = 1024  # where memory is short, the largest picture is halved, but not below this
_ACTIVATIONS_PER_CHANNEL = 32  # an upper estimate of the values that a decoder holds at once, for one of a token's


class TowerMemory(NamedTuple):
    """What pictures take on the first rank of each tensor-parallel group."""

    weight_bytes: int
    encoding_bytes: int  # at most
    max_tokens: int  # of a picture


class Vision:
    """Made from a model's JSON files alone. Where pictures are not taken, `info` is None and `absence` says why."""

    def __init__(self, files: ConfigFiles, description: ModelDescription, site: Site) -> None:
        self.info: PictureInfo | None = None
        self.absence = ""
        self.held_back_bytes = 0  # from the KV cache, for encoding
        self._files, self._description, self._site = files, description, site
        self._hidden_size = description.config.hidden_size
        self._sight = Sight()
        is_allowed = max_pictures(files.options) > 0
        if not files.whole.get("vision_config"):
            self.absence = "this model reads only text"
        elif files.options.language_model_only:
            self.absence = "--language-model-only is set"
        elif files.options.batch_invariant:
            self.absence = "--batch-invariant is set, and a picture's bits would depend on the batch"
        elif not is_allowed:
            self.absence = "--limit-mm-per-prompt allows none"
        else:
            try:
                self._describe()
            except ModelError as error:
                self._do_without(str(error).rstrip("."), logging.INFO)

    def _describe(self) -> None:
        from tokenloom.media.processor_files import read_picture_info  # it imports Pillow

        files, description = self._files, self._description
        info = read_picture_info(files.folder, files.whole, files.options)
        if description.family is not built_in_family(files.architecture):
            raise ModelError("only the built-in decoders take them, and this model runs on another")
        self._sight = Sight.of(files.whole, description.config)
        self.info = msgspec.structs.replace(info, max_tokens=min(info.max_tokens, self._site.max_positions))

    @property
    def prefilled_after_picture(self) -> int:
        """The tokens whose block, for an indexer, may begin in the picture. Only a prefill knows its position there."""
        return self._sight.indexer_block - 1

    def longest_chunk(self, max_num_batched_tokens: int) -> int:
        """A picture that is read both ways is never cut, whatever the limit."""
        return max(max_num_batched_tokens, self._uncut_tokens)

    def most_step_tokens(self, max_num_batched_tokens: int) -> int:
        """Such a picture may begin with the last token of a step's budget."""
        return max_num_batched_tokens + (self._site.max_positions if self._uncut_tokens else 0)

    @property
    def _uncut_tokens(self) -> int:
        """With the few tokens between a picture's crops."""
        return self.info.max_tokens * 9 // 8 if self.info is not None and self.info.is_bidirectional else 0

    def planned_memory(self, max_num_batched_tokens: int) -> TowerMemory | None:
        """For a site on the meta device. It imports transformers."""
        if self.info is None:
            return None
        try:
            tower, tokens = self._meta_tower(), self.info.max_tokens
            return TowerMemory(tower.weight_bytes, self._working_bytes(tower, tokens, max_num_batched_tokens), tokens)
        except Exception as error:
            self._do_without(_cannot_load(error))
            return None

    def before_warm_up(self, runner: ModelRunner) -> None:
        options = self._files.options
        if self.info is None:
            return
        if options.load_format != "dummy" and not has_tower(open_weights(options, self._site)):
            self._do_without("the checkpoint has no weights for its vision tower")
        elif self._sight.axis_of_pair:
            runner.slots.block_tables.keep_rotary_offsets()

    def load(
        self,
        runner: ModelRunner,
        draft_model: DraftModel | None,
        world: World,
        share: DeviceShare,
        max_num_batched_tokens: int,
        graph_bytes: int,
    ) -> None:
        """After warm-up, when it is known what the KV cache can spare. A group's first rank takes the tower."""
        if self.info is None:
            return
        site, encoder, problem, max_tokens = self._site, None, "", self.info.max_tokens
        self.held_back_bytes = self._uncut_tokens * _ACTIVATIONS_PER_CHANNEL * self._hidden_size * site.dtype.itemsize
        if site.position_in(Group.ATTENTION) == 0:
            has_room = partial(self._has_room, runner, share, max_num_batched_tokens, graph_bytes)
            try:
                tower = self._meta_tower()
                max_tokens = self._make_room(tower, max_num_batched_tokens, has_room)
                encoder = self._load_encoder(tower)
            except NotEnoughMemoryError as error:
                problem = str(error)
            except Exception as error:
                problem = _cannot_load(error)
        reports = world.control.gather_values((problem, max_tokens))
        if problems := [problem for problem, _ in reports if problem]:
            self._do_without(problems[0])
            return
        if (max_tokens := min(tokens for _, tokens in reports)) < self.info.max_tokens:
            self._log(logging.WARNING, f"takes pictures of only up to {max_tokens} tokens: memory holds no larger")
            self.info = msgspec.structs.replace(self.info, max_tokens=max_tokens)
        model = with_pictures(runner.model, site, self._sight)
        plan = compile_plan(equations_of(model), site.layout, draft_model.target_captures if draft_model else [])
        executor = Executor(plan, model, world, self._hidden_size, site.dtype)
        runner.pictures = PictureSteps(executor, runner.slots, self._sight, self.info.token_id, encoder)

    def _do_without(self, reason: str, level: int = logging.WARNING) -> None:
        self.info, self.absence, self.held_back_bytes = None, reason, 0
        self._log(level, f"takes no pictures: {reason}")

    def _log(self, level: int, predicate: str) -> None:
        if self._site.rank == 0 and self._site.device.type != "meta":
            logger.log(level, "%s %s.", self._files.model, predicate)

    def _meta_tower(self) -> Tower:
        return Tower(self._files.model, self._files.whole, self._hidden_size, self._site.dtype)

    def _working_bytes(self, tower: Tower, max_tokens: int, max_num_batched_tokens: int) -> int:
        """With a step's embeddings, which are there twice while they are joined."""
        rows = 2 * self.longest_chunk(max_num_batched_tokens) * (1 + self._sight.deepstack_layers)
        return tower.working_bytes(max_tokens) + rows * self._hidden_size * self._site.dtype.itemsize

    def _make_room(self, tower: Tower, max_num_batched_tokens: int, has_room: Callable[[int], bool]) -> int:
        """Holds back the memory for the largest picture that fits, and gives its tokens."""
        assert self.info is not None
        tokens, idle = self.info.max_tokens, _idle_bytes(self._site.device)
        while True:
            held_back = max(self.held_back_bytes, self._working_bytes(tower, tokens, max_num_batched_tokens) - idle)
            if has_room(needed := tower.weight_bytes + held_back):
                self.held_back_bytes = held_back
                return tokens
            if (tokens := tokens // 2) < _FEWEST_TOKENS:
                raise NotEnoughMemoryError(
                    f"its vision tower does not fit, with the {needed / memory.GIB:.1f} GiB that it needs. Lower "
                    "--max-model-len, or raise --gpu-memory-utilization or --tensor-parallel-size"
                )

    def _has_room(
        self, runner: ModelRunner, share: DeviceShare, max_num_batched_tokens: int, graph_bytes: int, needed: int
    ) -> bool:
        """Whether the cache can do without so many bytes: it must keep the context that was asked for, or else half of
        the one that it would hold."""
        options, layout, limit = self._files.options, runner.kv_store.layout, self._site.max_positions

        def cache(longest_step: int, taken: int) -> tuple[int, int]:
            one_request = layout.paging.most_held(limit, longest_step)
            pages, states = memory.affordable_pools(options, layout, share, runner.slots.count, one_request, taken)
            size = pages * layout.page_bytes + states * layout.state_bytes
            return layout.longest_context(pages, longest_step, limit), size

        context_without, _ = cache(max_num_batched_tokens, graph_bytes)
        context, size = cache(self.longest_chunk(max_num_batched_tokens), graph_bytes + needed)
        if options.num_gpu_blocks_override is not None:
            return size + graph_bytes + needed <= share.free_bytes
        return context == limit or (options.max_model_len is None and context >= max(2, context_without / 2))

    def _load_encoder(self, tower: Tower) -> PictureEncoder:
        from tokenloom.media.processor_pixels import Preprocessor

        assert self.info is not None
        site = self._site
        preprocess, is_gpu = Preprocessor(self.info, site.dtype), site.device.type == "cuda"
        # The allocator keeps each stream's memory apart, so the weights take none of what the steps have reserved.
        with torch.cuda.stream(torch.cuda.Stream(site.device)) if is_gpu else nullcontext():
            tower.allocate(site.device)
        if is_gpu:
            torch.cuda.synchronize(site.device)
        tower.weight_map(open_weights(self._files.options, site), site.quantization).load()
        if is_gpu:
            tower.encode(preprocess.for_warm_up())
        return PictureEncoder(tower, preprocess, 1 + self._sight.deepstack_layers, encodes_ahead=not is_gpu)


def plan_tower(files: ConfigFiles, description: ModelDescription) -> tuple[TowerMemory | None, str]:
    """Its memory on a GPU, and a sentence about it. A model that reads only text has neither."""
    site = site_for(description, files.options, Registry(Platform("cuda")), torch.device("meta"))
    vision = Vision(files, description, site)
    if (tower := vision.planned_memory(_USUAL_STEP_TOKENS)) is None:
        return None, f"It takes no pictures: {vision.absence}." if files.whole.get("vision_config") else ""
    weights, encoding = tower.weight_bytes / memory.GIB, tower.encoding_bytes / memory.GIB
    return tower, (
        f"The vision tower takes {weights:.2f} GiB on the first rank of each tensor-parallel group, and up to "
        f"{encoding:.2f} GiB to encode a picture of {tower.max_tokens:,} tokens. --language-model-only saves both."
    )


def _cannot_load(error: Exception) -> str:
    """transformers raises many kinds of error, for configs that the text model never reads."""
    return f"its vision tower cannot be loaded ({one_line(error).rstrip('.')[:300]})"


def _idle_bytes(device: torch.device) -> int:
    """The tower runs between the decoder's passes, and so in the memory that those have reserved."""
    return torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
