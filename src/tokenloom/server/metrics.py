"""Prometheus metrics. Names follow vLLM's where it has the same measure."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.core.protocol import EngineClient

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2, 3, 5, 7)]


class Metrics:
    def __init__(self, engine: EngineClient) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine))
        ProcessCollector(registry=registry)

        def seconds(name: str, about: str) -> Histogram:
            buckets = [round(edge, 3) for edge in _SECONDS]
            return Histogram(f"tokenloom:{name}_seconds", about, buckets=buckets, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to a reply's first token.")
        self.per_token = seconds("request_time_per_output_token", "A reply's mean time per token after its first.")
        self.latency = seconds("e2e_request_latency", "From a request's arrival to a reply's end.")
        self.finished = Counter(
            "tokenloom:request_success", "Replies that have ended.", ["finished_reason"], registry=registry
        )
        self.refused = Counter("tokenloom:request_errors", "Requests that got an error.", ["status"], registry=registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _EngineCollector(Collector):
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for name, about, value in [
            ("num_requests_running", "Replies in the running batch.", stats.running),
            ("num_requests_waiting", "Replies in the queue.", stats.waiting),
            ("kv_cache_pages", "The cache's size in pages.", stats.total_pages),
            ("kv_cache_used_pages", "Pages that running replies hold.", stats.used_pages),
            ("kv_cache_usage_perc", "The same, from 0 to 1.", stats.used_pages / max(1, stats.total_pages)),
        ]:
            yield GaugeMetricFamily(f"tokenloom:{name}", about, value)
        for name, about, value in [
            ("prompt_tokens", "Prompt tokens, cached or not.", stats.prompt_tokens),
            ("prefix_cache_queries", "The same, as the hit rate's denominator.", stats.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens that came from the cache.", stats.cached_tokens),
            ("generation_tokens", "Tokens generated.", stats.generated_tokens),
            ("num_preemptions", "Times that a running reply gave up its pages.", stats.preemptions),
            ("spec_decode_num_drafts", "Steps in which a reply had a draft checked.", stats.draft_steps),
            ("spec_decode_num_draft_tokens", "Tokens drafted.", stats.drafted_tokens),
            ("spec_decode_num_accepted_tokens", "Drafted tokens that were kept.", stats.accepted_tokens),
        ]:
            yield CounterMetricFamily(f"tokenloom:{name}", about, value)
