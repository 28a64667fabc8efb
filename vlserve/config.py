"""The server's settings. Each field is a flag of `vlserve serve` and a `VLSERVE_*` variable."""

from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from msgspec import Meta, Struct, structs

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MIB = 1 << 20
GIB = 1 << 30

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]


class Settings(Struct, frozen=True, kw_only=True):
    """`None` means chosen at start-up, to suit the model and the machine."""

    model: str = DEFAULT_MODEL

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    api_key: str | None = None
    served_model_name: str | tuple[str, ...] | None = None
    allowed_origins: tuple[str, ...] = ()
    public_metrics: bool = False
    # Longer than a client's or a proxy's, so that it is never we who close a connection in use.
    keep_alive_timeout: Seconds = 620.0

    revision: str | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    device: str = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    quantization: (
        Literal["int8", "fp8", "awq", "gptq", "compressed-tensors", "moe_wna16"] | None
    ) = None
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = {}
    generation_config: Literal["auto", "vllm"] = "auto"
    override_generation_config: dict[str, Any] = {}
    # These are vLLM's and SGLang's names, and all mean reasoning between <think> and </think>.
    reasoning_parser: (
        Literal["qwen3", "qwen3-thinking", "deepseek_r1", "deepseek-r1", "glm45"] | None
    ) = None
    seed: int | None = None
    threads: Count | None = None

    max_model_len: Annotated[int, Meta(ge=2)] | None = None
    max_num_seqs: Count = 128
    max_num_batched_tokens: Count | None = None
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"  # the last two are the same
    kv_cache_memory_bytes: Count | None = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.9
    block_size: Literal[16, 32, 64, 128] = 16
    enable_prefix_caching: bool = True
    max_queued_requests: Annotated[int, Meta(ge=0)] = 1024
    max_queued_bytes: Count = GIB
    max_request_bytes: Count = 88 * MIB  # parsing takes twice this

    attention_backend: Literal["auto", "torch", "cpu", "triton", "flashinfer"] = "auto"
    enforce_eager: bool = False
    deterministic: bool = False
    speculative_decoding: bool = True

    limit_mm_per_prompt: dict[str, int] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    allowed_media_domains: tuple[str, ...] = ()
    allowed_local_media_path: str | None = None
    media_timeout: Seconds = 30.0

    watchdog_timeout: Seconds = 30.0
    request_timeout: Seconds = 3600.0
    drain_timeout: Annotated[float, Meta(ge=0)] = 25.0
    crash_dump_folder: str | None = None
    max_crash_bundles: Annotated[int, Meta(ge=0)] = 20

    record: str | None = None
    record_max_bytes: Count = 10 * GIB
    data_dir: str | None = None
    max_batch_lines: Count = 50_000
    max_file_bytes: Count = 200 * MIB
    max_stored_file_bytes: Count | None = None
    max_stored_response_bytes: Annotated[int, Meta(ge=0)] = GIB

    tensor_parallel_size: Count = 1
    replicas: Count | None = None

    @property
    def served_names(self) -> tuple[str, ...]:
        """With none, any name reaches the model."""
        names = self.served_model_name or ()
        return (names,) if isinstance(names, str) else names

    @property
    def model_name(self) -> str:
        """In replies and metrics."""
        return next(iter(self.served_names), self.model)

    @property
    def reads_weights(self) -> bool:
        return self.load_format != "dummy"

    @property
    def data_folder(self) -> Path:
        return Path(self.data_dir or platformdirs.user_data_dir("vlserve")).expanduser()

    @property
    def bundle_folder(self) -> Path:
        if self.crash_dump_folder:
            return Path(self.crash_dump_folder).expanduser()
        return self.data_folder / "crashes"

    def without_secrets(self) -> "Settings":
        """What may be written to disk or sent to another process."""
        return structs.replace(self, api_key=None)
