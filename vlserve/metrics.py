"""Prometheus metrics: vLLM's names where the meaning is the same, `vlserve:` for the rest."""

from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from vlserve.messages import FaultKind, Load

# From a GPU's decode step to a long document on a CPU.
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)


class Metrics:
    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.model_name = model_name
        gauge, counter, histogram = self._gauge, self._counter, self._histogram

        self._running = gauge("vllm:num_requests_running", "Sequences that hold cache blocks.")
        self._waiting = gauge("vllm:num_requests_waiting", "Sequences that wait for room.")
        self._cache_usage = gauge("vllm:kv_cache_usage_perc", "KV cache in use, from 0 to 1.")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones too.")
        self._generated = counter("vllm:generation_tokens", "Tokens generated.")
        self._totals = {
            "preemptions": counter("vllm:num_preemptions", "Sequences that lost their blocks."),
            "prefix_queries": counter("vllm:prefix_cache_queries", "Tokens looked up."),
            "prefix_hits": counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache."),
            "image_queries": counter("vllm:mm_cache_queries", "Images or tiles looked up."),
            "image_hits": counter("vllm:mm_cache_hits", "Images or tiles already encoded."),
        }
        self._successes = Counter(
            "vllm:request_success",
            "Sequences that finished.",
            ["model_name", "finished_reason"],
            registry=self.registry,
        )
        self.first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.")
        self.between_tokens = histogram("vllm:inter_token_latency_seconds", "Between tokens.")
        self._latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self._queue = histogram("vllm:request_queue_time_seconds", "Until the first step.")
        self._prefill = histogram("vllm:request_prefill_time_seconds", "First step to first token.")
        self._decode = histogram("vllm:request_decode_time_seconds", "First token to last.")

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
        for reason in ("stop", "length"):
            self._successes.labels(model_name, reason)
        # Plain numbers, which are quicker to add to than a counter.
        self.prompt_tokens = self.generation_tokens = 0
        self._rendered_tokens = 0

    def render(self) -> bytes:
        self._generated.inc(self.generation_tokens - self._rendered_tokens)
        self._rendered_tokens = self.generation_tokens
        return generate_latest(self.registry)

    def prompted(self, tokens: int) -> None:
        self._prompt_tokens.inc(tokens)
        self.prompt_tokens += tokens

    def loaded(self, before: Load, load: Load) -> None:
        self._running.set(load.running)
        self._waiting.set(load.waiting)
        self._cache_usage.set(load.cache_usage)
        for name, counter in self._totals.items():
            if grown := getattr(load, name) - getattr(before, name):
                counter.inc(grown)

    def finished(self, reason: str, queued: float | None, first: float, last: float) -> None:
        """The seconds from a request's arrival to a choice's first step, first token and last."""
        self._successes.labels(self.model_name, reason).inc()
        self._latency.observe(last)
        self._decode.observe(last - first)
        if queued is not None:
            self._queue.observe(queued)
            self._prefill.observe(first - queued)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, ["model_name"], registry=self.registry).labels(self.model_name)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, ["model_name"], registry=self.registry).labels(self.model_name)

    def _histogram(self, name: str, text: str) -> Histogram:
        family = Histogram(name, text, ["model_name"], buckets=SECONDS, registry=self.registry)
        return family.labels(self.model_name)
