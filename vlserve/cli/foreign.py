"""Flags that people bring from vLLM and SGLang, and what becomes of each.

A flag is accepted only if it asks for what vlserve does anyway, or cannot change an answer.
"""

import re
from typing import NamedTuple


class Foreign(NamedTuple):
    note: str
    values: int = 0  # how many words follow it at most
    only: str = ".*"  # the values that are accepted
    advice: str = ""  # for any other value

    def accepts(self, value: str) -> bool:
        return re.fullmatch(self.only, "".join(value.split()), re.IGNORECASE) is not None


SHORT = {
    "-cc": "--compilation-config",
    "-dp": "--data-parallel-size",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}

# Other names of our own flags.
RENAMED = {
    "--context-length": "--max-model-len",
    "--data-parallel-size": "--replicas",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--disable-cuda-graph": "--enforce-eager",
    "--disable-radix-cache": "--no-enable-prefix-caching",
    "--dp-size": "--replicas",
    "--enable-deterministic-inference": "--deterministic",
    "--language-model-only": "--limit-mm-per-prompt=image=0,video=0",
    "--chunked-prefill-size": "--max-num-batched-tokens",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--max-running-requests": "--max-num-seqs",
    "--mem-fraction-static": "--gpu-memory-utilization",
    "--model-path": "--model",
    "--random-seed": "--seed",
    "--shutdown-timeout": "--drain-timeout",
    "--tp": "--tensor-parallel-size",
    "--tp-size": "--tensor-parallel-size",
}

# What the hub's client reads from the environment.
VARIABLES = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}

_MANY = 1000


def _each(note: str, switches: str = "", options: str = "", lists: str = "") -> dict[str, Foreign]:
    kinds = (switches, 0), (options, 1), (lists, _MANY)
    return {f"--{name}": Foreign(note, count) for names, count in kinds for name in names.split()}


def _only(names: str, values: str, advice: str) -> dict[str, Foreign]:
    rule = Foreign("that is what vlserve does", 1, values, advice)
    return {f"--{name}": rule for name in names.split()}


FOREIGN = {
    **_each("a checkpoint's code is never run", "trust-remote-code", "code-revision"),
    **_each("prefill is always chunked", "enable-chunked-prefill disable-chunked-mm-input"),
    **_each(
        "tool calls are always parsed, in the model's own format",
        "enable-auto-tool-choice",
        "tool-call-parser",
    ),
    **_each(
        "it is always on",
        "enable-cache-report enable-metrics enable-multimodal enable-offline-docs "
        "enable-prompt-tokens-details enable-request-id-headers trust-request-mm-kwargs",
    ),
    **_each(
        "logs follow --log-level and never hold a prompt; --record keeps requests",
        "disable-log-requests disable-log-stats disable-uvicorn-access-log enable-log-outputs "
        "enable-log-requests log-requests use-tqdm-on-load",
        "log-level-http log-requests-level max-log-len uvicorn-log-level",
    ),
    **_each(
        "vlserve sizes its own caches",
        "disable-mm-preprocessor-cache skip-mm-profiling",
        "encoder-cache-size max-total-tokens mm-processor-cache-gb mm-processor-cache-type "
        "num-gpu-blocks-override page-size prefix-caching-hash-algo swap-space",
    ),
    **_each(
        "vlserve schedules by its own rules",
        "async-scheduling disable-overlap-schedule",
        "api-server-count long-prefill-token-threshold max-prefill-tokens performance-mode "
        "schedule-conservativeness schedule-policy scheduling-policy stream-interval",
    ),
    **_each(
        "vlserve chooses its own kernels",
        "disable-cascade-attn disable-custom-all-reduce enable-expert-parallel "
        "enable-flashinfer-autotune enable-torch-compile skip-server-warmup",
        "compilation-config cuda-graph-max-bs distributed-executor-backend grammar-backend "
        "guided-decoding-backend max-cudagraph-capture-size max-seq-len-to-capture "
        "mm-attention-backend mm-encoder-attn-backend mm-encoder-tp-mode model-impl moe-backend "
        "optimization-level safetensors-load-strategy",
        "cudagraph-capture-sizes",
    ),
    **_each(
        "vlserve drafts with no draft model, and no draft changes a token",
        options="speculative-algo speculative-algorithm speculative-config speculative-eagle-topk "
        "speculative-num-draft-tokens speculative-num-steps",
    ),
    **_each(
        "the template is given the form of content that it reads",
        options="chat-template-content-format",
    ),
    "--logits-processors": Foreign(
        "the n-gram guards of MinerU and DeepSeek-OCR are built in",
        _MANY,
        r".*:(MinerU|NGramPerReq|NoRepeatNGram)LogitsProcessor",
        "no outside code is run. Leave it out, and see the loop guards in the API's docs",
    ),
    **_only(
        "pipeline-parallel-size pp-size nnodes",
        "1",
        "split the model with --tensor-parallel-size, and use more machines with --replicas",
    ),
    **_only("data-parallel-size dp-size", "1", "use --replicas"),  # one copy needs no Ray
    **_only("cpu-offload-gb", r"0(\.0)?", "weights stay on their device. Use a smaller model"),
    **_only("logprobs-mode", "raw_logprobs", "scores are the model's own. Leave it out"),
    **_only("max-logprobs", "1?[0-9]|20", "a request gets 20 alternatives at most"),
    **_only(
        "media-io-kwargs",
        r'\{"video":\{"num_frames":-1\}\}',
        "choose frames with fps or max_frames in --mm-processor-kwargs",
    ),
    **_only("response-role", "assistant", "replies come from the assistant. Leave it out"),
    **_only("runner task", "auto|generate", "vlserve only generates text"),
    **_only("tokenizer-mode config-format", "auto|hf", "only transformers' files are read"),
}

# What to do in place of a flag that would change answers, or the way that clients connect.
REFUSED = {
    f"--{name}": advice
    for names, advice in {
        "config": "give its settings as flags or as VLSERVE_* variables",
        "enable-lora lora-modules lora-paths": "merge the adapter into the checkpoint",
        "hf-overrides json-model-override-args rope-scaling": "edit a copy of config.json",
        "middleware root-path uds": "put a reverse proxy in front",
        "ssl-ca-certs ssl-certfile ssl-keyfile": "put a proxy that speaks TLS in front",
        "tokenizer tokenizer-path": "copy the tokenizer's files into the model's folder",
    }.items()
    for name in names.split()
}
