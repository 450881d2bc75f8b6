"""The engine's settings: one definition gives the CLI's flags and `LLM`'s keywords."""

import logging
import os
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenloom.core.errors import ConfigError
from tokenloom.core.vllm_options import log_ignored, translate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

logger = logging.getLogger(__name__)


def _flag(text: str, *short: str) -> Meta:
    return Meta(description=text, extra={"short": short})


Count = Annotated[int, Meta(ge=1)]
Size = Annotated[float, Meta(ge=0)]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]


class WeightTransfer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a trainer broadcasts new weights."""

    backend: Literal["nccl", "gloo"] = "nccl"


class SpeculativeConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of vLLM's --speculative-config that apply here."""

    method: Literal["ngram", "eagle3", "mtp"]
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=15)] = 4  # the most: the draft length adapts
    model: str | None = None  # eagle3's checkpoint
    revision: str | None = None
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=8)] | None = None  # ngram: the tokens that must match
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=8)] | None = None
    adaptive: bool = True  # ours: false always verifies the most drafts that the batch has room for

    def __post_init__(self) -> None:
        if (self.prompt_lookup_min or 1) > (self.prompt_lookup_max or 8):
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        if self.method == "eagle3" and self.model is None:
            raise ValueError('eagle3 needs "model", the name or folder of its checkpoint')


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Names follow vLLM's. Build it with `engine_options`, which checks the values."""

    model: str
    revision: Annotated[str | None, _flag("A branch, tag or commit of the model.")] = None
    load_format: Annotated[Literal["auto", "dummy"], _flag("dummy: random weights, from a config alone.")] = "auto"
    hf_overrides: Annotated[dict[str, Any] | None, _flag("JSON that overrides keys of config.json.")] = None
    runner: Annotated[Literal["auto", "generate", "pooling"], _flag("pooling: embeddings or scores.")] = "auto"
    pooler_config: Annotated[dict[str, Any] | None, _flag('JSON: {"pooling_type": "MEAN", "normalize": true}.')] = None
    model_impl: Annotated[Literal["auto", "transformers"], _flag("transformers: run its own modules.")] = "auto"
    device: Annotated[str, _flag("auto, cpu, cuda or cuda:N.")] = "auto"
    dtype: Annotated[str, _flag("auto, bfloat16, float16 or float32.")] = "auto"
    quantization: Annotated[str | None, _flag("fp8, int8 or int4: quantise a 16-bit checkpoint at load.")] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "fp8_e4m3"], _flag("auto or fp8.")] = "auto"
    seed: Annotated[int | None, _flag("Seeds the requests that bring no seed of their own.")] = None
    batch_invariant: Annotated[bool, _flag("The same bits for a request in any batch.")] = False
    logprobs_mode: Annotated[LogprobsMode, _flag("processed_logprobs: of the distribution drawn from.")] = (
        "raw_logprobs"
    )
    max_logprobs: Annotated[int, Meta(ge=-1), _flag("The most logprobs a position may list; -1 is all.")] = 20

    max_model_len: Annotated[Count | None, _flag("The context. Default: the model's, or what fits.")] = None
    max_num_seqs: Annotated[Count | None, _flag("The most requests that run at once.")] = None
    max_num_batched_tokens: Annotated[Count | None, _flag("The most tokens in one step.")] = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1), _flag("The share of a GPU's memory to use.")] = 0.9
    block_size: Annotated[Count, _flag("Tokens in a page of the cache; a power of two.")] = 16
    num_gpu_blocks_override: Annotated[Count | None, _flag("The pool's size in pages, on any device.")] = None
    enable_prefix_caching: Annotated[bool, _flag("Reuse the cache of earlier requests.")] = True
    kv_offloading_size: Annotated[Size | None, _flag("GiB of host memory for evicted pages, over all ranks.")] = None
    enforce_eager: Annotated[bool, _flag("Use no CUDA graphs.")] = False
    piecewise_graphs: Annotated[bool, _flag("Use CUDA graphs for short steps with prompts too.")] = True
    kernels: Annotated[dict[str, str] | None, _flag('JSON that names an op\'s kernel: {"linear": "torch"}.')] = None
    count_expert_hits: Annotated[bool, _flag("Count the experts that steps read, for benchmarks.")] = False
    speculative_config: Annotated[SpeculativeConfig | None, _flag('JSON: {"method": "ngram"}, eagle3 or mtp.')] = None

    tensor_parallel_size: Annotated[Count, _flag("Ranks that share each request's attention heads.", "-tp")] = 1
    data_parallel_size: Annotated[Count, _flag("Groups of ranks that hold different requests.", "-dp")] = 1
    dense_tp_size: Annotated[Count | None, _flag("Ranks that share a dense MLP. Default: the -tp size.")] = None
    enable_expert_parallel: Annotated[bool, _flag("Give each rank whole experts, not a slice of each.")] = False
    expert_parallel_size: Annotated[Count | None, _flag("Sets of experts; each is cut over its share of ranks.")] = None
    moe_dispatcher: Annotated[Literal["auto", "static", "dynamic"], _flag("How tokens reach their experts.")] = "auto"
    step_timeout: Annotated[float, Meta(gt=0), _flag("Seconds of silence after which a rank counts as hung.")] = 120.0
    startup_timeout: Annotated[float, Meta(gt=0), _flag("Seconds that start-up may make no progress.")] = 300.0

    enable_lora: Annotated[bool, _flag("Take LoRA adapters.")] = False
    max_loras: Annotated[Count, _flag("The most adapters in one step.")] = 4
    max_lora_rank: Annotated[Count, _flag("The highest rank of an adapter.")] = 16
    lora_target_modules: Annotated[list[str] | None, _flag("The only modules that adapters may change.")] = None
    enable_sleep_mode: Annotated[bool, _flag("Let the engine give up its memory and take it back.")] = False
    weight_transfer_config: Annotated[WeightTransfer | None, _flag('JSON: {"backend": "nccl"}, for training.')] = None

    language_model_only: Annotated[bool, _flag("Load no vision tower, and take no pictures.")] = False
    limit_mm_per_prompt: Annotated[dict[str, Any] | None, _flag('JSON: {"image": 8}, the most in a prompt.')] = None
    mm_processor_kwargs: Annotated[dict[str, Any] | None, _flag("JSON for the model's image processor.")] = None
    allowed_media_domains: Annotated[list[str] | None, _flag("Hosts that pictures may be fetched from.")] = None
    allowed_local_media_path: Annotated[str | None, _flag("The folder that file: pictures may lie in.")] = None

    tokenizer: Annotated[str | None, _flag("Take the tokeniser from another name or folder.")] = None
    skip_tokenizer_init: Annotated[bool, _flag("Work on token ids alone.")] = False
    chat_template: Annotated[str | None, _flag("A Jinja template, or its file, in place of the model's.")] = None
    tool_call_parser: Annotated[str | None, _flag("The tool-call format. Default: detected.")] = None
    reasoning_parser: Annotated[str | None, _flag("The reasoning format. Default: detected.")] = None
    default_chat_template_kwargs: Annotated[dict[str, Any] | None, _flag("JSON for every chat's template.")] = None
    generation_config: Annotated[str, _flag("Sampling defaults: auto (the model's), vllm (none) or a folder.")] = "auto"
    override_generation_config: Annotated[dict[str, Any] | None, _flag("JSON that overrides those defaults.")] = None
    trust_remote_code: Annotated[bool, _flag("Does nothing: a checkpoint's code never runs.")] = False
    enable_auto_tool_choice: Annotated[bool, _flag("Does nothing: tool calls are always parsed.")] = False

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def num_speculative_tokens(self) -> int:
        """The most drafts that a step verifies, and so how far past a request's last token it may write."""
        return self.speculative_config.num_speculative_tokens if self.speculative_config else 0


_IGNORED = {"trust_remote_code": "a checkpoint's code never runs", "enable_auto_tool_choice": "it is always on"}


def engine_options(model: str | os.PathLike[str], **settings: Any) -> EngineOptions:
    """Check a user's settings. None stands for the default."""
    if not isinstance(model, str | os.PathLike):
        raise ConfigError(f"The model must be a Hugging Face name or a folder, not {model!r}.")
    settings, ignored = translate(settings, EngineOptions.__struct_fields__)
    log_ignored(ignored)
    given = {name: _plain(name, value) for name, value in settings.items() if value is not None}
    if os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0"):
        given.setdefault("batch_invariant", True)
    try:
        options = msgspec.convert({"model": os.fspath(model), **given}, EngineOptions)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        raise ConfigError(f"Bad value for {where.rstrip('`')}: {problem}.") from None
    if options.block_size & (options.block_size - 1):
        raise ConfigError(f"block_size must be a power of two, not {options.block_size}.")
    for name, reason in _IGNORED.items():
        if getattr(options, name):
            logger.warning("%s does nothing: %s.", name, reason)
    return options


def value_type(field: msgspec.structs.FieldInfo) -> type:
    """What an option takes on a command line; `dict` stands for JSON."""
    info = msgspec.inspect.type_info(field.type)
    while isinstance(info, msgspec.inspect.Metadata | msgspec.inspect.UnionType):
        info = info.type if isinstance(info, msgspec.inspect.Metadata) else info.types[0]
    types = {"BoolType": bool, "IntType": int, "FloatType": float, "DictType": dict, "StructType": dict}
    return list if isinstance(info, msgspec.inspect.ListType) else types.get(type(info).__name__, str)


def _plain(name: str, value: Any) -> Any:
    """Paths, torch dtypes and torch devices travel as their names."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value).removeprefix("torch.") if name in ("dtype", "device") else value
