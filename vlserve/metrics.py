"""Prometheus metrics: vLLM's names where the meaning is the same, `vlserve:` for the rest."""

import time
from collections.abc import Mapping
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from vlserve.errors import ApiError
from vlserve.messages import FaultKind, Load, Stepped
from vlserve.supervisor.generation import Generation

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
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival.")
        self._between_tokens = histogram("vllm:inter_token_latency_seconds", "Between tokens.")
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
        self._out_of_memory = counter("vlserve:out_of_memory_steps", "Steps retried smaller.")
        self._cancelled = counter("vlserve:requests_cancelled", "Sequences stopped unfinished.")
        self._failed = counter("vlserve:requests_failed", "Sequences that the engine failed.")
        self.faults = Counter(
            "vlserve:engine_faults", "Engine faults.", ["kind"], registry=self.registry
        )
        for kind in get_args(FaultKind):
            self.faults.labels(kind)
        for reason in ("stop", "length"):
            self._successes.labels(model_name, reason)
        # For the periodic log line.
        self.prompt_tokens = self.generation_tokens = 0

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def stepped(self, result: Stepped, generations: Mapping[int, Generation]) -> None:
        now = time.monotonic()
        count = 0
        for sample in result.samples:
            generation = generations.get(sample.seq)
            if generation is None or sample.error is not None:
                continue
            if generation.first_token_at is None:
                generation.first_token_at = now
                self._first_token.observe(now - generation.origin.arrival)
                self._prompt_tokens.inc(len(generation.prompt.token_ids))
                self.prompt_tokens += len(generation.prompt.token_ids)
            else:
                self._between_tokens.observe(now - generation.last_token_at)
            generation.last_token_at = now
            count += 1
        self._generated.inc(count)
        self.generation_tokens += count
        if result.out_of_memory:
            self._out_of_memory.inc()

    def loaded(self, before: Load, load: Load) -> None:
        self._running.set(load.running)
        self._waiting.set(load.waiting)
        self._cache_usage.set(load.cache_usage)
        for name, counter in self._totals.items():
            if grown := getattr(load, name) - getattr(before, name):
                counter.inc(grown)

    def ended(self, generation: Generation) -> None:
        outcome, arrival = generation.outcome, generation.origin.arrival
        if outcome is None:
            self._cancelled.inc()
        elif isinstance(outcome, ApiError):
            self._failed.inc()
        elif generation.scheduled_at is not None and generation.first_token_at is not None:
            self._successes.labels(self.model_name, outcome).inc()
            self._latency.observe(generation.last_token_at - arrival)
            self._queue.observe(generation.scheduled_at - arrival)
            self._prefill.observe(generation.first_token_at - generation.scheduled_at)
            self._decode.observe(generation.last_token_at - generation.first_token_at)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, ["model_name"], registry=self.registry).labels(self.model_name)

    def _counter(self, name: str, text: str) -> Counter:
        return Counter(name, text, ["model_name"], registry=self.registry).labels(self.model_name)

    def _histogram(self, name: str, text: str) -> Histogram:
        family = Histogram(name, text, ["model_name"], buckets=SECONDS, registry=self.registry)
        return family.labels(self.model_name)
