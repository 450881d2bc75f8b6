"""What becomes of each flag of `vllm serve`, and each keyword of vLLM's `LLM`, that Tokenloom has no option for.

It has no effect, since it only tunes vLLM's insides; or it is refused, since it would change a result. An option of
ours with the same name comes first. docs/from-vllm.md is made from these tables.
"""

import difflib
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from tokenloom.core.errors import ConfigError

logger = logging.getLogger(__name__)


class Group(NamedTuple):
    """Options with one fate. `NAME=A|B` lists the values that are accepted, beside those that turn a feature off."""

    reason: str
    options: str

    @property
    def accepted_values(self) -> dict[str, list[str]]:
        entries = (entry.partition("=") for entry in self.options.split())
        return {name: values.split("|") if values else [] for name, _, values in entries}


NO_EFFECT = [
    Group(
        "Tokenloom picks its own kernels and graphs",
        """attention_backend attention_config moe_backend linear_backend mamba_backend gdn_prefill_backend kernel_config
        ir_op_priority enable_flashinfer_autotune enable_bf16x3_router_gemm enable_flash_late_interaction
        compilation_config optimization_level performance_mode cudagraph_capture_sizes cuda_graph_sizes
        max_cudagraph_capture_size max_seq_len_to_capture disable_cascade_attn use_fp64_gumbel additional_config
        guided_decoding_backend override_attention_dtype""",
    ),
    Group(
        "steps always overlap, and prompts are always chunked",
        """async_scheduling enable_chunked_prefill max_num_scheduled_tokens max_num_partial_prefills
        max_long_partial_prefills long_prefill_token_threshold scheduler_reserve_full_isl watermark
        prefill_schedule_interval stream_interval num_scheduler_steps preemption_mode""",
    ),
    Group(
        "Tokenloom lays out its own cache",
        """swap_space prefix_caching_hash_algo prefix_match_unit mamba_cache_mode mamba_block_size mamba_cache_dtype
        mamba_ssm_cache_dtype enable_mamba_cache_stochastic_rounding mamba_cache_philox_rounds kv_sharing_fast_prefill
        disable_hybrid_kv_cache_manager enable_cumem_allocator kv_offloading_backend""",
    ),
    Group(
        "Tokenloom starts its own ranks, and plans their collectives",
        """disable_custom_all_reduce all2all_backend enable_dbo ubatch_size dbo_decode_token_threshold
        dbo_prefill_token_threshold disable_nccl_for_dp_synchronization enable_eplb eplb_config
        expert_placement_strategy enable_ep_weight_filter max_parallel_loading_workers ray_workers_use_nsight
        distributed_timeout_seconds cpu_distributed_timeout_seconds numa_bind numa_bind_nodes numa_bind_cpus
        data_parallel_backend data_parallel_rpc_port data_parallel_address master_addr master_port dcp_comm_backend
        dcp_kv_cache_interleave_size cp_kv_cache_interleave_size api_server_count renderer_num_workers
        data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
        dp_supervisor_probe_failure_threshold disable_frontend_multiprocessing""",
    ),
    Group(
        "Tokenloom reads only the config, the tokeniser and the safetensors, in its own way",
        """safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        model_loader_extra_config ignore_patterns use_tqdm_on_load pt_load_map_location code_revision
        allow_deprecated_quantization fail_on_environ_validation""",
    ),
    Group(
        "Tokenloom encodes and caches pictures in its own way, and takes no video",
        """media_io_kwargs mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb
        mm_encoder_tp_mode mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin interleave_mm_strings skip_mm_profiling
        video_pruning_rate mm_tensor_ipc mm_ipc_gpu_memory_gb disable_chunked_mm_input disable_mm_preprocessor_cache""",
    ),
    Group(
        "Tokenloom keeps and shards LoRA adapters in its own way",
        """max_cpu_loras lora_dtype fully_sharded_loras
        specialize_active_lora enable_tower_connector_lora enable_mixed_moe_lora_format enable_moe_shared_loras""",
    ),
    Group(
        "the log has one line a request and never a prompt, and --log-level sets how much else",
        """disable_log_requests enable_log_requests enable_log_outputs enable_log_deltas max_log_len log_error_stack
        uvicorn_log_level disable_uvicorn_access_log disable_access_log_for_endpoints log_config_file disable_log_stats
        aggregate_engine_logging enable_logging_iteration_details""",
    ),
    Group(
        "/metrics always has the same metrics, and there are no traces",
        """show_hidden_metrics_for_version kv_cache_metrics kv_cache_metrics_sample cudagraph_metrics
        enable_mfu_metrics enable_layerwise_nvtx_tracing jit_monitor_mode jit_monitor_verbose profiler_config
        otlp_traces_endpoint collect_detailed_traces enable_server_load_tracking""",
    ),
    Group(
        "Tokenloom always does this, or detects it",
        """enable_prompt_tokens_details enable_request_id_headers enable_reasoning chat_template_content_format""",
    ),
    Group(
        "the HTTP server has its own settings",
        "h11_max_incomplete_event_size h11_max_header_count enable_offline_docs fingerprint_mode fingerprint_value",
    ),
]

REFUSED = [
    Group("a request names its own adapter", "default_mm_loras"),
    Group(
        "models generate, embed or score, as --runner says",
        "task=auto|generate|embed|embedding|score convert=auto|none|embed",
    ),
    Group(
        "there is no pipeline or context parallelism; use --tensor-parallel-size",
        "pipeline_parallel_size=1 decode_context_parallel_size=1 prefill_context_parallel_size=1",
    ),
    Group(
        "ranks on several hosts are started by torchrun",
        """distributed_executor_backend=mp|uni|ray nnodes=1 node_rank headless data_parallel_rank
        data_parallel_start_rank data_parallel_size_local data_parallel_hybrid_lb data_parallel_external_lb
        data_parallel_multi_port_external_lb enable_elastic_ep""",
    ),
    Group("set CUDA_VISIBLE_DEVICES", "device_ids"),
    Group("set HF_HUB_CACHE", "download_dir"),
    Group("set HF_TOKEN", "hf_token=True"),
    Group("use --gpu-memory-utilization or --num-gpu-blocks-override", "kv_cache_memory_bytes"),
    Group(
        "weights stay on the device",
        """cpu_offload_gb cpu_offload_params offload_backend=auto offload_group_size offload_num_in_group=1
        offload_prefetch_step=1 offload_params""",
    ),
    Group("servers do not exchange caches or their events", "kv_transfer_config kv_events_config ec_transfer_config"),
    Group(
        "the cache has one dtype and no calibration, and windows are the model's",
        "calculate_kv_scales kv_cache_dtype_skip_layers disable_sliding_window",
    ),
    Group(
        "the config and the tokeniser are read in Hugging Face's form; see --hf-overrides and --tokenizer",
        """tokenizer_mode=auto|hf|slow config_format=auto|hf hf_config_path tokenizer_revision=main quantization_config
        model_class_overrides""",
    ),
    Group(
        "vLLM's plug-ins do not run here",
        """logits_processors io_processor_plugin reasoning_parser_plugin tool_parser_plugin worker_cls=auto
        worker_extension_cls scheduler_cls middleware""",
    ),
    Group("the server runs no tools", "tool_server"),
    Group("requests are served in the order of their arrival", "scheduling_policy=fcfs"),
    Group(
        "prompts are text, token ids and pictures, and replies are tokens",
        "enable_prompt_embeds enable_mm_embeds mm_encoder_only enable_return_routed_experts diffusion_config",
    ),
    Group("set it in each request", "return_tokens_as_token_ids enable_force_include_usage"),
    Group("a model's reasoning markers come from --reasoning-parser", "reasoning_config"),
    Group(
        "the API has no such variant",
        """response_role=assistant exclude_tools_when_tool_choice_none trust_request_chat_template tokens_only
        enable_per_request_metrics enable_tokenizer_info_endpoint disable_fastapi_docs""",
    ),
    Group(
        "the server speaks HTTP on a TCP port, with the certificate that it started with", "uds grpc enable_ssl_refresh"
    ),
]

# Options that are parts of one of ours: the option, and the key in it.
MERGED = {
    "rope_scaling": ("hf_overrides", "rope_scaling"),
    "rope_theta": ("hf_overrides", "rope_theta"),
    "spec_method": ("speculative_config", "method"),
    "spec_model": ("speculative_config", "model"),
    "spec_tokens": ("speculative_config", "num_speculative_tokens"),
}
SAFETENSORS_LOADERS = ("safetensors", "fastsafetensors", "runai_streamer", "instanttensor", "hf")
DRAFTER_TUNING = (
    "enforce_eager", "moe_backend", "attention_backend", "draft_tensor_parallel_size", "max_model_len",
    "disable_padded_drafter_batch", "use_local_argmax_reduction",
)  # fmt: skip

_NO_EFFECT = {name: group for group in NO_EFFECT for name in group.accepted_values}
_REFUSED = {name: group for group in REFUSED for name in group.accepted_values}
_RUNNERS = {"generate": "generate", "embed": "pooling", "embedding": "pooling", "score": "pooling"}
_SCALED_NUMBER = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
_SCALES = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def translate(
    settings: Mapping[str, Any], own: Collection[str], as_flags: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """vLLM's settings as ours, whose names are `own`, and those without effect. One error lists all refusals."""

    def spelled(name: str) -> str:
        return "--" + name.replace("_", "-") if as_flags else name

    ours = {name: value for name, value in settings.items() if name in own}
    ignored, problems = [], []
    for name, value in settings.items():
        if name in own:
            continue
        if name in _NO_EFFECT:
            ignored += [] if value is None else [spelled(name)]
        elif name in _REFUSED:
            if not _is_neutral(name, value):
                problems.append(f"{spelled(name)} is not supported: {_REFUSED[name].reason}.")
            elif name in ("task", "convert") and str(value) in _RUNNERS and ours.get("runner") in (None, "auto"):
                ours["runner"] = _RUNNERS[value]
        elif name in MERGED and MERGED[name][0] in own:
            if value is not None:
                option, key = MERGED[name]
                ours[option] = {**_as_mapping(spelled(option), ours.get(option)), key: value}
        elif name == "structured_outputs_config":
            for key, part in _as_mapping(spelled(name), value).items():
                if key == "reasoning_parser" and key in own:
                    ours[key] = part or ours.get(key)
                elif key in ("backend", "disable_additional_properties") or not part:
                    ignored.append(f"{spelled(name)}.{key}")
                else:
                    problems.append(f"{spelled(name)}.{key} is not supported.")
        else:
            close = difflib.get_close_matches(name, [*own, *_NO_EFFECT, *_REFUSED], n=1, cutoff=0.8)
            hint = f" Did you mean {spelled(close[0])}?" if close else ""
            problems.append(f"{spelled(name)} is not an {'option' if as_flags else 'engine option'}.{hint}")
    if problems:
        raise ConfigError("\n       ".join(problems))
    ignored += [spelled(name) + part for name, part in _translate_values(ours)]
    return ours, ignored


def log_ignored(ignored: list[str]) -> None:
    if ignored:
        logger.warning("These options only tune vLLM's insides, and have no effect here: %s.", ", ".join(ignored))


def _is_neutral(name: str, value: Any) -> bool:
    return not value or str(value) in _REFUSED[name].accepted_values[name]


def _as_mapping(name: str, value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a JSON object, not {value!r}.")
    return value or {}


def _translate_values(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """Rewrites vLLM's spellings of our options' values. Returns the option and the part of each that it drops."""
    dropped = []
    for name in settings.keys() & {"max_model_len", "max_num_batched_tokens"}:
        if scaled := _SCALED_NUMBER.fullmatch(str(settings[name])):
            settings[name] = round(float(scaled[1]) * _SCALES[scaled[2]])
    if str(settings.get("max_model_len")) in ("auto", "-1"):  # what fits, as by default
        del settings["max_model_len"]
    if settings.get("model_impl") == "vllm":  # its own families, as ours are by default
        del settings["model_impl"]
    if settings.get("load_format") in SAFETENSORS_LOADERS:
        dropped.append(("load_format", f" {settings.pop('load_format')}"))
    if isinstance(drafts := settings.get("speculative_config"), Mapping):
        dropped += [("speculative_config", f".{key}") for key in drafts if key in DRAFTER_TUNING]
        settings["speculative_config"] = drafts = {key: drafts[key] for key in drafts if key not in DRAFTER_TUNING}
        method = str(drafts.get("method"))
        if method.endswith("_mtp") or method == "ngram_gpu":
            drafts["method"] = "ngram" if method == "ngram_gpu" else "mtp"
    return dropped
