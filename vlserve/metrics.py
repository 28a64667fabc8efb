"""Prometheus metrics: vLLM's names where the meaning is the same, `vlserve:` for the rest."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar, get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from vlserve.messages import Capacity, FaultKind, FinishReason, Load

# From a GPU's decode step to a long document on a CPU. vLLM's dashboards name some of the bounds.
_FRACTIONS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.5, 0.75)
SECONDS = (*_FRACTIONS, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
TOKENS = tuple(first * 10**power for power in range(6) for first in (1, 2, 5))

M = TypeVar("M", Counter, Gauge, Histogram)


class BufferedHistogram:
    """For what every step observes. A step leaves the CPU's caches cold, so one value at a time
    costs several times as much as each of a run."""

    SIZE = 256

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self._values: list[float] = []

    def observe(self, value: float) -> None:
        self._values.append(value)
        if len(self._values) == self.SIZE:
            self.flush()

    def flush(self) -> None:
        for value in self._values:
            self._histogram.observe(value)
        self._values.clear()


class Metrics:
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.model_name = model_name
        self._families: dict[str, Any] = {}
        self._load = Load()
        # Plain numbers, which are quicker to add to than a counter.
        self.prompt_tokens = self.generation_tokens = 0
        self._rendered_tokens = 0
        self._add_vllm_metrics()
        self._add_own_metrics()

    def _add_vllm_metrics(self) -> None:
        gauge, counter, histogram = self._gauge, self._counter, self._histogram
        running = gauge("vllm:num_requests_running", "Sequences that hold cache blocks.")
        running.set_function(lambda: self._load.running)
        for waiting in (
            gauge("vllm:num_requests_waiting", "Sequences that wait for room."),
            gauge("vllm:num_requests_waiting_by_reason", "The same, by reason.", reason="capacity"),
        ):
            waiting.set_function(lambda: self._load.waiting)
        cache_usage = gauge("vllm:kv_cache_usage_perc", "KV cache in use, from 0 to 1.")
        cache_usage.set_function(lambda: self._load.cache_usage)
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones too.")
        self._computed, self._cached = (
            counter("vllm:prompt_tokens_by_source", "Of finished requests.", source=source)
            for source in ("local_compute", "local_cache_hit")
        )
        self._generated = counter("vllm:generation_tokens", "Tokens generated.")
        self._totals = {
            "preemptions": counter("vllm:num_preemptions", "Sequences that lost their blocks."),
            "prefix_queries": counter("vllm:prefix_cache_queries", "Tokens looked up."),
            "prefix_hits": counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache."),
            "image_queries": counter("vllm:mm_cache_queries", "Images or tiles looked up."),
            "image_hits": counter("vllm:mm_cache_hits", "Images or tiles already encoded."),
            "drafts": counter("vllm:spec_decode_num_drafts", "Runs of guessed tokens."),
            "drafted": counter("vllm:spec_decode_num_draft_tokens", "Guessed tokens that ran."),
            "drafts_accepted": counter("vllm:spec_decode_num_accepted_tokens", "Right guesses."),
        }
        self.first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.")
        self.between_tokens = BufferedHistogram(
            histogram("vllm:inter_token_latency_seconds", "Between tokens.")
        )
        self._latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self._queue = histogram("vllm:request_queue_time_seconds", "Until the first step.")
        self._prefill = histogram("vllm:request_prefill_time_seconds", "First step to first token.")
        self._decode = histogram("vllm:request_decode_time_seconds", "First token to last.")
        self._inference = histogram("vllm:request_inference_time_seconds", "From the first step.")
        self._per_token = histogram("vllm:request_time_per_output_token_seconds", "A mean of each.")
        self._prompts = histogram("vllm:request_prompt_tokens", "Of each prompt.", TOKENS)
        self._answers = histogram("vllm:request_generation_tokens", "Of each choice.", TOKENS)
        self.step_tokens = BufferedHistogram(
            histogram("vllm:iteration_tokens_total", "Of each step.", TOKENS)
        )
        for reason in get_args(FinishReason):
            self._successes(reason)
        self._http_requests = Counter(
            "http_requests", "Replies.", ["handler", "method", "status"], registry=self.registry
        )
        self._http_seconds = Histogram(
            "http_request_duration_seconds",
            "To the end of the reply.",
            ["handler", "method"],
            buckets=(0.1, 1, 10, 100),
            registry=self.registry,
        )

    def _add_own_metrics(self) -> None:
        gauge, counter, histogram = self._gauge, self._counter, self._histogram
        self.restarts = counter("vlserve:engine_restarts", "Engines started after a fault.")
        self.restart_seconds = histogram(
            "vlserve:engine_restart_seconds", "From fault to resumption."
        )
        self.convictions = counter("vlserve:convictions", "Requests found to break the engine.")
        self.since_progress = gauge("vlserve:seconds_since_progress", "As the watchdog counts.")
        self.out_of_memory = counter("vlserve:out_of_memory_steps", "Steps retried smaller.")
        self.cancelled = counter("vlserve:requests_cancelled", "Sequences stopped unfinished.")
        self.failed = counter("vlserve:requests_failed", "Sequences that the engine failed.")
        self.faults = Counter(
            "vlserve:engine_faults", "Engine faults.", ["kind"], registry=self.registry
        )
        for kind in get_args(FaultKind):
            self.faults.labels(kind)

    def render(self) -> bytes:
        self._generated.inc(self.generation_tokens - self._rendered_tokens)
        self._rendered_tokens = self.generation_tokens
        self.between_tokens.flush()
        self.step_tokens.flush()
        return generate_latest(self.registry)

    def omit(self, names: re.Pattern[str]) -> None:
        """For a backend that cannot know them: a zero would pass for a measurement."""
        for name in filter(names.match, self._families):
            self.registry.unregister(self._families[name])

    def sized(self, capacity: Capacity, prefix_caching: bool) -> None:
        """Routers such as llm-d's read the cache's shape from these labels."""
        self._gauge(
            "vllm:cache_config_info",
            "Always 1.",
            block_size=str(capacity.block_size),
            num_gpu_blocks=str(capacity.num_blocks),
            enable_prefix_caching=str(prefix_caching),
        ).set(1)

    def refused(self, feature: str) -> Gauge:
        return self._gauge("vlserve:feature_refused", "1 while it is refused.", feature=feature)

    def replied(self, handler: str, method: str, status: int, seconds: float) -> None:
        self._http_requests.labels(handler, method, f"{status // 100}xx").inc()
        self._http_seconds.labels(handler, method).observe(seconds)

    def used(self, prompt_tokens: int, cached_tokens: int, prompts: int, choices: int) -> None:
        """A finished request's totals. As in vLLM, each choice counts its prompt."""
        for _ in range(choices):
            self._prompts.observe(prompt_tokens / prompts)
        self._cached.inc(cached_tokens)
        self._computed.inc(max(0, prompt_tokens - cached_tokens))

    def prompted(self, tokens: int) -> None:
        self._prompt_tokens.inc(tokens)
        self.prompt_tokens += tokens

    def loaded(self, before: Load, load: Load) -> None:
        self._load = load
        if load == before:
            return
        for name, counter in self._totals.items():
            if grown := getattr(load, name) - getattr(before, name):
                counter.inc(grown)

    def finished(
        self, reason: str, tokens: int, queued: float | None, first: float, last: float
    ) -> None:
        """The seconds from a request's arrival to a choice's first step, first token and last."""
        self._successes(reason).inc()
        self._answers.observe(tokens)
        self._per_token.observe((last - first) / max(1, tokens - 1))
        self._latency.observe(last)
        self._decode.observe(last - first)
        if queued is not None:
            self._queue.observe(queued)
            self._prefill.observe(first - queued)
            self._inference.observe(last - queued)

    def _successes(self, reason: str) -> Counter:
        return self._counter("vllm:request_success", "Finished sequences.", finished_reason=reason)

    def _gauge(self, name: str, text: str, **labels: str) -> Gauge:
        return self._series(Gauge, name, text, labels)

    def _counter(self, name: str, text: str, **labels: str) -> Counter:
        return self._series(Counter, name, text, labels)

    def _histogram(self, name: str, text: str, buckets: Sequence[float] = SECONDS) -> Histogram:
        return self._series(Histogram, name, text, {}, buckets=buckets)

    def _series(
        self, kind: type[M], name: str, text: str, labels: dict[str, str], **more: Any
    ) -> M:
        """vLLM's dashboards select by the engine's number, which is 0 where there is one."""
        engine = {"engine": "0"} if name.startswith("vllm:") else {}
        labels = {"model_name": self.model_name, **engine, **labels}
        if name not in self._families:
            self._families[name] = kind(name, text, list(labels), registry=self.registry, **more)
        series: M = self._families[name].labels(**labels)
        return series
