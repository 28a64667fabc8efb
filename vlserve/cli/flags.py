"""What `--help` says of each setting: its group, what its value is called, and what it does."""

from typing import NamedTuple


class Flag(NamedTuple):
    metavar: str | None  # None for a switch or a choice
    help: str


GROUPS: dict[str, dict[str, Flag]] = {
    "Address": {
        "host": Flag("HOST", "The address to listen on; 0.0.0.0 is every interface."),
        "port": Flag("PORT", "The port to listen on; 0 picks a free one."),
        "api_key": Flag(
            "KEY", "Require this key on every route but /health, /live and the playground."
        ),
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
        "generation_config": Flag(
            None, "auto takes sampling defaults from the checkpoint, and vllm ignores them."
        ),
        "override_generation_config": Flag(
            "JSON", 'Sampling defaults, and a cap: {"temperature": 0, "max_new_tokens": 4096}.'
        ),
        "reasoning_parser": Flag(
            "NAME", "Return a chat's reasoning in its own field. Use qwen3 for <think> tags."
        ),
        "seed": Flag("INT", "Make the seeds that the server picks for requests repeatable."),
        "threads": Flag("N", "CPU threads for the model. Default: the usable cores."),
    },
    "Capacity": {
        "max_model_len": Flag(
            "TOKENS",
            "The most tokens in a prompt and its answer. "
            "Default: the model's context, or what the KV cache holds.",
        ),
        "max_num_seqs": Flag("N", "The most sequences that run at once."),
        "max_num_batched_tokens": Flag(
            "TOKENS", "The most tokens in one step. Default: chosen for the device."
        ),
        "kv_cache_dtype": Flag(
            None, "fp8 lets a GPU's KV cache hold twice the tokens, at lower precision."
        ),
        "kv_cache_memory_bytes": Flag(
            "BYTES", "The KV cache's size. Default: chosen from the free memory."
        ),
        "gpu_memory_utilization": Flag("FRACTION", "The share of the GPU's memory to use."),
        "block_size": Flag(None, "Tokens in a block of the KV cache."),
        "enable_prefix_caching": Flag(None, "Reuse the work on prompts that begin alike."),
        "max_queued_requests": Flag("N", "The most requests that may wait; more get 429."),
        "max_queued_bytes": Flag(
            "BYTES", "The most memory that open requests may hold; past it, new ones get 429."
        ),
        "max_request_bytes": Flag("BYTES", "The largest request body; a larger one gets 413."),
    },
    "Kernels": {
        "attention_backend": Flag(None, "Which kernels run the model."),
        "enforce_eager": Flag(None, "Do not use CUDA graphs."),
        "deterministic": Flag(None, "Give a request the same tokens whatever else is running."),
        "speculative_decoding": Flag(
            None,
            "Guess the next tokens and check several in one step. Answers do not change, apart "
            "from rounding on a GPU.",
        ),
    },
    "Media": {
        "limit_mm_per_prompt": Flag(
            "JSON", 'The most images and videos in a request. Default: {"image": 100, "video": 4}.'
        ),
        "mm_processor_kwargs": Flag(
            "JSON", 'Default options for sizing images and video, as in {"max_pixels": 1003520}.'
        ),
        "allowed_media_domains": Flag(
            "HOST...", "Fetch images and video only from these hosts, which may be private."
        ),
        "allowed_local_media_path": Flag("DIR", "Allow file: URLs under this folder."),
        "media_timeout": Flag(
            "SECONDS", "The time allowed to fetch a file, or to decode an image."
        ),
    },
    "Faults": {
        "watchdog_timeout": Flag("SECONDS", "Restart the engine after this long with no progress."),
        "request_timeout": Flag("SECONDS", "End a request with 504 after this long."),
        "drain_timeout": Flag("SECONDS", "How long open requests may take to finish at shutdown."),
        "crash_dump_folder": Flag(
            "DIR", "Where crash bundles go. Default: crashes/ in the data folder."
        ),
        "max_crash_bundles": Flag("N", "The most crash bundles to keep; 0 writes none."),
    },
    "State": {
        "record": Flag(
            "DIR", "Record every request and answer in this folder, for vlserve replay."
        ),
        "record_max_bytes": Flag("BYTES", "The most disk space for that recording."),
        "data_dir": Flag(
            "DIR",
            "The folder for files, batches, stored responses and crash bundles. "
            "Default: ~/.local/share/vlserve.",
        ),
        "max_batch_lines": Flag("N", "The most requests in one batch."),
        "max_file_bytes": Flag("BYTES", "The largest uploaded file."),
        "max_stored_file_bytes": Flag(
            "BYTES",
            "The most disk space for uploads and batch results. Default: 90% of what is free.",
        ),
        "max_stored_response_bytes": Flag(
            "BYTES", "The most disk space for stored responses; 0 stores none."
        ),
    },
    "Scale": {
        "tensor_parallel_size": Flag("N", "Split the model over N GPUs, or N processes on a CPU."),
        "replicas": Flag("N", "Serve this many copies of the model through Ray Serve."),
    },
}
