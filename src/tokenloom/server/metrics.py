"""Prometheus metrics. Each is exported as `tokenloom:NAME`, and as `vllm:NAME` with vLLM's labels."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.core.options import EngineOptions
from tokenloom.core.protocol import EngineClient, EngineStats

_SECONDS = [round(base * 10.0**power, 3) for power in range(-3, 3) for base in (1, 2, 3, 5, 7)]
_TOKENS = [base * 10**power for power in range(7) for base in (1, 2, 5)]
# vLLM's earlier names, which routers and dashboards still read.
_EARLIER_NAMES = {
    "kv_cache_usage_perc": "gpu_cache_usage_perc",
    "prefix_cache_queries": "gpu_prefix_cache_queries",
    "prefix_cache_hits": "gpu_prefix_cache_hits",
    "prefix_cache_hit_rate": "gpu_prefix_cache_hit_rate",
    "inter_token_latency_seconds": "time_per_output_token_seconds",
}


class Metrics:
    def __init__(self, engine: EngineClient, options: EngineOptions, model_name: str, adapters: Collector) -> None:
        own = CollectorRegistry()
        own.register(_EngineCollector(engine, options))
        own.register(adapters)
        self._registry = CollectorRegistry()
        self._registry.register(_UnderBothNames(own, model_name))
        ProcessCollector(registry=self._registry)

        def seconds(name: str, about: str) -> Histogram:
            return Histogram(f"tokenloom:{name}_seconds", about, buckets=_SECONDS, registry=own)

        def tokens(name: str, about: str) -> Histogram:
            return Histogram(f"tokenloom:request_{name}_tokens", about, buckets=_TOKENS, registry=own)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to a reply's first token.")
        self.between_tokens = seconds("inter_token_latency", "Between two deliveries of a reply's tokens.")
        self.per_token = seconds("request_time_per_output_token", "A reply's mean time per token after its first.")
        self.latency = seconds("e2e_request_latency", "From a request's arrival to a reply's end.")
        self.queue_time = seconds("request_queue_time", "A reply's wait in the engine for its first step.")
        self.prefill_time = seconds("request_prefill_time", "From a reply's first step to its first token.")
        self.decode_time = seconds("request_decode_time", "From a reply's first token to its last.")
        self.prompt_tokens = tokens("prompt", "The prompt of each reply that has ended.")
        self.generated_tokens = tokens("generation", "The length of each reply that has ended.")
        self.longest_reply = tokens("max_num_generation", "The longest reply of each request that has ended.")
        self.finished = Counter(
            "tokenloom:request_success", "Replies that have ended.", ["finished_reason"], registry=own
        )
        self.refused = Counter("tokenloom:request_errors", "Requests that got an error.", ["status"], registry=own)
        for reason in ("stop", "length", "abort", "error"):  # from 0, so that a rate sees the first of each
            self.finished.labels(reason)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _UnderBothNames(Collector):
    def __init__(self, own: CollectorRegistry, model_name: str) -> None:
        self._own = own
        self._labels = {"model_name": model_name, "engine": "0"}

    def collect(self) -> Iterator[Metric]:
        for family in self._own.collect():
            yield family
            name = family.name.removeprefix("tokenloom:")
            for alias in filter(None, [name, _EARLIER_NAMES.get(name)]):
                copy = Metric(f"vllm:{alias}", family.documentation, family.type)
                for sample in family.samples:
                    suffix = sample.name.removeprefix(family.name)
                    copy.add_sample(copy.name + suffix, self._labels | sample.labels, sample.value)
                yield copy


class _EngineCollector(Collector):
    def __init__(self, engine: EngineClient, options: EngineOptions) -> None:
        self._engine = engine
        self._options = options

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        missed = stats.prompt_tokens - stats.cached_tokens + stats.host_cached_tokens
        for name, about, value in [
            ("num_requests_running", "Replies in the running batch.", stats.running),
            ("num_requests_waiting", "Replies in the queue.", stats.waiting),
            ("kv_cache_pages", "The cache's size in pages.", stats.total_pages),
            ("kv_cache_used_pages", "Pages that running replies hold.", stats.used_pages),
            ("kv_cache_usage_perc", "The same, from 0 to 1.", stats.used_pages / max(1, stats.total_pages)),
            ("host_cache_pages", "The size of the cache's tier in host memory.", stats.total_host_pages),
            ("host_cache_used_pages", "Pages that it holds.", stats.used_host_pages),
            ("prefix_cache_hit_rate", "Since the start.", stats.cached_tokens / max(1, stats.prompt_tokens)),
        ]:
            yield GaugeMetricFamily(f"tokenloom:{name}", about, value)
        for name, about, value in [
            ("prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
            ("prefix_cache_queries", "The same, as the hit rate's denominator.", stats.prompt_tokens),
            (
                "prefix_cache_hits",
                "Prompt tokens that came from either tier of the cache.",
                stats.cached_tokens,
            ),
            ("external_prefix_cache_queries", "Prompt tokens that the device's cache did not have.", missed),
            ("external_prefix_cache_hits", "Those that came back from host memory.", stats.host_cached_tokens),
            ("generation_tokens", "Tokens generated.", stats.generated_tokens),
            ("num_preemptions", "Times that a running reply gave up its pages.", stats.preemptions),
            ("spec_decode_num_drafts", "Steps in which a reply had a draft checked.", stats.draft_steps),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", stats.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were kept.", stats.accepted_tokens),
        ]:
            yield CounterMetricFamily(f"tokenloom:{name}", about, value)
        config = {
            "block_size": self._options.block_size,
            "num_gpu_blocks": stats.total_pages,
            "enable_prefix_caching": self._options.enable_prefix_caching,
        }
        info = GaugeMetricFamily("tokenloom:cache_config_info", "The cache's settings, as labels.", labels=list(config))
        info.add_metric(list(map(str, config.values())), 1)
        yield info


def load_line(stats: EngineStats, earlier: EngineStats, seconds: float) -> str:
    """The log's line on the load since the `earlier` stats."""
    prompt, cached = stats.prompt_tokens - earlier.prompt_tokens, stats.cached_tokens - earlier.cached_tokens
    return (
        f"Load: {stats.running} running, {stats.waiting} waiting, "
        f"KV cache {stats.used_pages / max(1, stats.total_pages):.0%} used; "
        f"{prompt / seconds:.0f} prompt tokens/s ({cached / max(1, prompt):.0%} cached), "
        f"{(stats.generated_tokens - earlier.generated_tokens) / seconds:.0f} generated tokens/s"
    )
