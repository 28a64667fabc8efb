"""What `vlserve doctor` finds out: the machine, and the self-check on every back end."""

import dataclasses
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Literal, NamedTuple

import msgspec
import torch
from msgspec import structs

from vlserve import __version__
from vlserve.config import Settings
from vlserve.engine.runner.cuda_device import CudaDevice
from vlserve.engine.runner.graphs import DecodeGraphs
from vlserve.engine.runner.memory import size
from vlserve.errors import UsageError
from vlserve.kernels import cpu, select
from vlserve.kernels.gpu import machine
from vlserve.kernels.quantized import FP8, FP8_BY_ROW
from vlserve.kernels.reference import Kernels
from vlserve.kernels.samples import Inputs, Shapes
from vlserve.kernels.selfcheck import Check, checks, summarize
from vlserve.layers.layer import CacheSize
from vlserve.layers.weights import RandomWeights
from vlserve.models.transformer import Transformer
from vlserve.resources import available_memory, usable_cores
from vlserve.spec import ExpertSpec, RecurrentSpec, Scheme, TextSpec

# Qwen2-VL-7B's, with the head norms, vision heads and activations of the other families.
DEFAULT_SHAPES = Shapes(
    hidden=3584,
    heads=28,
    kv_heads=4,
    head_dim=128,
    qk_norm=True,
    vision_heads=16,
    vision_head_dims=(64, 72, 80),
    activations=("silu", "gelu", "gelu_tanh", "quick_gelu"),
    # Qwen3.5's heads, but few, as they are all alike.
    recurrent=RecurrentSpec(key_heads=1, value_heads=2, key_dim=128, value_dim=128, taps=4),
    experts=ExpertSpec(count=8, chosen=2, size=512, shared_size=512),
    schemes=(FP8_BY_ROW, Scheme(kind="int", bits=4, inputs=128)),
)
PACKAGES = ("torch", "triton", "flashinfer-python", "transformers")
CPU_FORMATS = (("auto", None), ("float32", None), ("bfloat16", None), ("auto", "int8"))
# Runs one check and says what it found: None if there was nothing to do.
Trial = Callable[[], str | None]
Status = Literal["pass", "fail", "skip"]


class Row(NamedTuple):
    name: str  # back end/kernel
    status: Status
    detail: str


class Variant(NamedTuple):
    """One way to set up a back end. Its row passes when all of them do."""

    label: str
    kernels: Kernels
    deterministic: bool


def environment(device: torch.device) -> dict[str, str]:
    found = {"vlserve": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    found["cpu"] = f"{processor}, {usable_cores()} cores, {size(available_memory())} free"
    found["gpu"] = "none in use"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        memory, cuda = size(gpu.total_memory), torch.version.cuda
        found["gpu"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, CUDA {cuda}"
    return found


def chosen(device: torch.device, shapes: Shapes, stored: str) -> dict[str, str]:
    """What `vlserve serve` would use."""
    return select.choose(Settings(device=str(device)), shapes, stored, lambda: None).describe()


def machine_checks(device: torch.device, asked: str) -> Iterator[Row]:
    """What only a GPU needs is skipped, not failed, on a machine that has none."""
    unusable = machine.why_unusable() if device.type == "cpu" and asked == "auto" else None
    if unusable:
        yield Row("gpu/usable", "fail", unusable)
    lacking: Status = "fail" if unusable or device.type == "cuda" else "skip"
    for name, problem in machine.triton_needs().items():
        yield Row(f"triton/{name}", lacking if problem else "pass", problem or "")


def cpu_checks(shapes: Shapes) -> Iterator[Row]:
    for name in cpu.instruction_sets():
        made = (cpu.create(dtype, quantization, True, name) for dtype, quantization in CPU_FORMATS)
        variants = [Variant(k.describe()["dtype"], k, True) for k in made if k is not None]
        yield from _rows(f"cpu-{name}", variants, shapes, _compare)
    if not cpu.instruction_sets():
        yield Row("cpu/all", "skip", select.NO_NATIVE_LIBRARY)


def gpu_checks(device: torch.device, shapes: Shapes) -> Iterator[Row]:
    """On a CPU, the caller must have asked Triton for its interpreter."""
    if device.type == "cuda":
        dtypes, suffix = ["bfloat16", "float16"], ""
        # The only back end of an old GPU, and every kernel's fallback.
        plain = Kernels(device, select.choose_dtype("auto", "bfloat16", device))
        variant = Variant(plain.describe()["dtype"], plain, False)
        yield from _rows("torch", [variant], shapes, _compare)
    else:
        # The interpreter's time grows with the heads, and they are all alike.
        shapes = dataclasses.replace(shapes, vision_heads=min(shapes.vision_heads, 2))
        dtypes, suffix = ["float16"], " interpreted"
    formats = [msgspec.convert({"dtype": dtype}, Settings) for dtype in dtypes]
    formats.append(structs.replace(formats[0], deterministic=True))
    formats.append(structs.replace(formats[0], kv_cache_dtype="fp8"))
    yield from _gpu_rows("triton", formats, suffix, device, shapes)
    # Each format is another build of minutes.
    yield from _gpu_rows("flashinfer", formats[:1], suffix, device, shapes)


def compile_checks(architecture: str, shapes: Shapes) -> Iterator[Row]:
    try:
        from vlserve.kernels.gpu.compiler import SHARED_MEMORY, CompilingKernels
    except ImportError as error:
        raise UsageError(f"--compile-for needs triton: {error}") from error
    known = {f"sm_{capability}": capability for capability in SHARED_MEMORY}
    if architecture not in known:
        raise UsageError(f"--compile-for {architecture} is not one of {', '.join(known)}")
    capability = known[architecture]

    def build(check: Check, kernels: Kernels, shapes: Shapes) -> str | None:
        assert isinstance(kernels, CompilingKernels)
        kernels.shared_bytes.clear()
        check.run(Inputs(kernels, shapes, kernels.dtype))
        if not kernels.shared_bytes:
            return None
        return f"{max(kernels.shared_bytes) / 1024:.0f} of {SHARED_MEMORY[capability]} KiB shared"

    variants = []
    for deterministic, cache in ((False, torch.bfloat16), (True, torch.bfloat16), (False, FP8)):
        kernels = CompilingKernels(capability, torch.bfloat16, deterministic)
        kernels.cache_dtype = cache
        variants.append(Variant(_label(kernels, deterministic), kernels, False))
    return _rows(f"triton-{architecture}", variants, shapes, build)


def check_graphs(kernels: Kernels, shapes: Shapes, cuda: CudaDevice) -> float:
    """Start-up's check of graph replay, on a small random decoder with these heads."""
    spec = TextSpec(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        layers=2,
        heads=shapes.heads,
        kv_heads=shapes.kv_heads,
        head_dim=shapes.head_dim,
        max_positions=1024,
        norm_eps=1e-6,
        rope_theta=1e6,
        qk_norm=shapes.qk_norm,
    )
    with torch.inference_mode():
        model = Transformer(spec, RandomWeights(kernels))
        model.allocate(CacheSize(9, shapes.block_size))
        return DecodeGraphs(model, cuda, 8, spec.max_positions).verify()


def _gpu_rows(
    name: str, formats: list[Settings], suffix: str, device: torch.device, shapes: Shapes
) -> Iterator[Row]:
    variants = []
    try:
        for own in formats:
            settings = structs.replace(own, attention_backend=name)
            kernels = select.create(name, device, settings, shapes, own.dtype)
            label = _label(kernels, own.deterministic) + suffix
            variants.append(Variant(label, kernels, own.deterministic))
    except select.Unavailable as error:
        # One that is installed and does not start is broken, not absent.
        status: Status = "fail" if isinstance(error, select.Broken) else "skip"
        for kernel in ("paged_prefill", "paged_decode") if name == "flashinfer" else ("all",):
            yield Row(f"{name}/{kernel}", status, str(error))
        return
    yield from _rows(name, variants, shapes, _compare, "paged" if name == "flashinfer" else "")
    if device.type != "cuda":
        yield Row(f"{name}/graph_replay", "skip", "it needs an NVIDIA GPU")
        return

    def replay(kernels: Kernels) -> str:
        return _error(check_graphs(kernels, shapes, CudaDevice(device)))

    yield _row(f"{name}/graph_replay", {v.label: partial(replay, v.kernels) for v in variants})


def _rows(
    name: str,
    variants: list[Variant],
    shapes: Shapes,
    attempt: Callable[[Check, Kernels, Shapes], str | None],
    prefix: str = "",
) -> Iterator[Row]:
    trials: dict[str, dict[str, Trial]] = {}
    for label, kernels, deterministic in variants:
        for check in checks(kernels, shapes, deterministic):
            if check.name.startswith("paged" if kernels.cache_dtype == FP8 else prefix):
                trials.setdefault(check.name, {})[label] = partial(attempt, check, kernels, shapes)
    return (_row(f"{name}/{kernel}", by_label) for kernel, by_label in trials.items())


def _row(name: str, trials: dict[str, Trial]) -> Row:
    found = []
    for label, trial in trials.items():
        try:
            if (result := trial()) is not None:
                found.append(f"{label}: {result}")
        except Exception as error:  # A compiler or a driver may raise anything.
            return Row(name, "fail", f"{label}: {summarize(error)}")
    return Row(name, "pass", ", ".join(found))


def _compare(check: Check, kernels: Kernels, shapes: Shapes) -> str:
    return _error(check.compare(kernels, shapes))


def _error(error: float) -> str:
    return f"{error:.0e}" if error else "exact"


def _label(kernels: Kernels, deterministic: bool) -> str:
    cache = " with an fp8 cache" if kernels.cache_dtype == FP8 else ""
    return kernels.describe()["dtype"] + (" deterministic" if deterministic else "") + cache
