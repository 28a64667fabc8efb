"""What `--help` says of each setting: its group, what its value is called, and what it does."""

from typing import NamedTuple


class Flag(NamedTuple):
    metavar: str | None  # None for a switch or a choice
    help: str


GROUPS: dict[str, dict[str, Flag]] = {
    "Address": {
        "host": Flag("HOST", "The address to listen on; 0.0.0.0 is every interface."),
        "port": Flag("PORT", "The port to listen on; 0 picks a free one."),
        "api_key": Flag("KEY", "Require this bearer token on all but the probes and playground."),
        "served_model_name": Flag("NAME...", "The model's names in the API; other names get 404."),
        "allowed_origins": Flag("ORIGIN...", "Web origins that may call the server; * is any."),
        "public_metrics": Flag(None, "Serve /metrics without the API key."),
        "keep_alive_timeout": Flag("SECONDS", "Close a connection that is idle for this long."),
    },
    "Model": {
        "model": Flag("MODEL", "A hub id or a local folder."),
        "revision": Flag("REV", "The branch, tag or commit of a hub model."),
        "load_format": Flag(None, "dummy makes random weights from the config, for benchmarks."),
        "device": Flag("DEVICE", "auto, cpu, cuda or cuda:N."),
        "dtype": Flag(None, "The number format to compute in."),
        "quantization": Flag(
            None,
            "int8 and fp8 quantise ordinary weights as they load. "
            "Other values must match the checkpoint.",
        ),
        "chat_template": Flag("TEMPLATE", "A Jinja file or text to use as the chat template."),
        "default_chat_template_kwargs": Flag(
            "JSON", 'Defaults for the template\'s variables: {"enable_thinking": false}.'
        ),
        "generation_config": Flag(None, "vllm ignores the checkpoint's sampling defaults."),
        "override_generation_config": Flag(
            "JSON", 'Sampling defaults, and a cap: {"temperature": 0, "max_new_tokens": 4096}.'
        ),
        "reasoning_parser": Flag("NAME", "Give a chat's reasoning apart from its content."),
        "seed": Flag("INT", "Makes the seeds of requests that bring none repeatable."),
        "threads": Flag("N", "CPU threads for the model. Default: the usable cores."),
    },
    "Capacity": {
        "max_model_len": Flag(
            "TOKENS", "Prompt and answer together. Default: the model's, or what the cache holds."
        ),
        "max_num_seqs": Flag("N", "Sequences that run at once."),
        "max_num_batched_tokens": Flag("TOKENS", "Tokens in one step. Default: by device."),
        "kv_cache_dtype": Flag(None, "On a GPU, fp8 holds twice the tokens, less exactly."),
        "kv_cache_memory_bytes": Flag("BYTES", "The KV cache's size. Default: by free memory."),
        "gpu_memory_utilization": Flag("FRACTION", "The share of the GPU's memory to use."),
        "block_size": Flag(None, "Tokens in a block of the KV cache."),
        "enable_prefix_caching": Flag(None, "Reuse the work on prompts that begin alike."),
        "max_queued_requests": Flag("N", "Requests that may wait; more get 429."),
        "max_queued_bytes": Flag("BYTES", "Memory that open requests may hold; more get 429."),
        "max_request_bytes": Flag("BYTES", "The largest request body; a larger one gets 413."),
    },
    "Kernels": {
        "attention_backend": Flag(None, "Which kernels run the model."),
        "enforce_eager": Flag(None, "Do not use CUDA graphs."),
        "deterministic": Flag(None, "Give a request the same tokens whatever runs beside it."),
        "speculative_decoding": Flag(None, "Check guessed tokens several at a time."),
    },
    "Media": {
        "limit_mm_per_prompt": Flag("JSON", 'Most items in a request: {"image": 8, "video": 1}.'),
        "mm_processor_kwargs": Flag("JSON", 'Preprocessing defaults: {"max_pixels": 1003520}.'),
        "allowed_media_domains": Flag(
            "HOST...", "Fetch media from these hosts only, private ones included."
        ),
        "allowed_local_media_path": Flag("DIR", "Allow file: URLs under this folder."),
        "media_timeout": Flag("SECONDS", "The time allowed to fetch or decode one item."),
    },
    "Faults": {
        "watchdog_timeout": Flag("SECONDS", "Replace an engine after this long with no progress."),
        "request_timeout": Flag("SECONDS", "End a request with 504 after this long."),
        "drain_timeout": Flag("SECONDS", "The time that open requests get at shutdown."),
        "crash_dump_folder": Flag("DIR", "Where crash bundles go. Default: in the data folder."),
        "max_crash_bundles": Flag("N", "Bundles to keep; 0 writes none."),
    },
    "State": {
        "record": Flag("DIR", "Record every request and answer in this capture."),
        "record_max_bytes": Flag("BYTES", "The most that the capture may hold."),
        "data_dir": Flag("DIR", "For files, batches and bundles. Default: the user's data folder."),
        "max_batch_lines": Flag("N", "The most requests in one batch."),
        "max_file_bytes": Flag("BYTES", "The largest uploaded file."),
        "max_stored_file_bytes": Flag(
            "BYTES", "The disk space for uploads and batch results. Default: by free space."
        ),
        "max_stored_response_bytes": Flag(
            "BYTES", "The disk space for stored responses; 0 stores none."
        ),
    },
    "Scale": {
        "tensor_parallel_size": Flag("N", "Split the model over N GPUs, or N processes on a CPU."),
        "replicas": Flag("N", "Serve this many copies of the model through Ray Serve."),
    },
}
