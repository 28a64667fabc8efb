"""Choose the device, the number format and the back end."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import torch

from vlserve.config import Settings
from vlserve.errors import UsageError
from vlserve.kernels import cpu
from vlserve.kernels.gpu import machine
from vlserve.kernels.gpu.base import GpuKernels, substitute
from vlserve.kernels.quantized import FP8, FP8_BY_ROW
from vlserve.kernels.reference import Kernels
from vlserve.kernels.samples import Shapes
from vlserve.kernels.selfcheck import checks, summarize
from vlserve.spec import Checkpoint

log = logging.getLogger(__name__)

# Best first. Triton also runs on a CPU, in its interpreter, but only when asked for by name.
PREFERENCE = {"cpu": ("cpu", "torch"), "cuda": ("flashinfer", "triton", "torch")}
NO_NATIVE_LIBRARY = (
    "there is no native library for this machine "
    "(it needs x86-64 Linux with AVX2, and a C++ compiler at install time)"
)


class Unavailable(Exception):
    """A back end cannot serve this model with these settings. The message says why."""


class Broken(Unavailable):
    """It is installed, and does not start."""


def select_kernels(
    settings: Settings, checkpoint: Checkpoint, tick: Callable[[], None] = lambda: None
) -> Kernels:
    shapes = Shapes.of(checkpoint, settings.block_size)
    if settings.quantization == "fp8" and not shapes.schemes:
        shapes = replace(shapes, schemes=(FP8_BY_ROW,))
    return choose(settings, shapes, checkpoint.dtype, tick)


def choose(settings: Settings, shapes: Shapes, stored: str, tick: Callable[[], None]) -> Kernels:
    """The best back end that passes its checks. One asked for by name has no fallback."""
    device = choose_device(settings.device)
    asked = settings.attention_backend
    refusals: dict[str, str] = {}
    if device.type == "cuda" and asked != "torch":
        for problem in filter(None, machine.triton_needs().values()):
            log.warning("Triton's kernels may fail: %s", problem)
    for name in PREFERENCE[device.type] if asked == "auto" else (asked,):
        try:
            kernels = create(name, device, settings, shapes, stored)
            kernels.tick = tick
            verify(kernels, shapes, settings.deterministic, repair=asked == "auto")
        except Unavailable as error:
            refusals[name] = str(error)
            continue
        for refused, reason in refusals.items():
            log.warning("USING THE %s BACK END in place of %s: %s", name.upper(), refused, reason)
        return kernels
    if asked != "auto":
        raise UsageError(f"--attention-backend {asked} cannot be used: {refusals[asked]}")
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals.items())
    raise UsageError(f"no back end can run with these settings ({reasons})")


def verify(kernels: Kernels, shapes: Shapes, deterministic: bool, repair: bool) -> None:
    """Run the self-check. With `repair`, a GPU kernel that fails gives way to the reference."""
    if type(kernels) is Kernels:
        return
    for check in checks(kernels, shapes, deterministic):
        while True:
            try:
                check.compare(kernels, shapes)
                break
            except Exception as error:  # A compiler or a driver may raise anything.
                problem = f"its {check.name} kernel failed the self-check: {summarize(error)}"
                if not (repair and isinstance(kernels, GpuKernels)):
                    raise Unavailable(problem) from error
                suspect = next((s for s in check.suspects if s not in kernels.replaced), None)
                if suspect is None or not kernels.fall_back(suspect):
                    raise Unavailable(problem) from error
                new = substitute(suspect)
                old = kernels.name if new == "torch" else "torch"
                log.warning(
                    "USING %s FOR %s in place of %s: %s", new.upper(), suspect, old, problem
                )
        kernels.tick()


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and (cause := machine.why_unusable()):
            log.warning("USING THE CPU, as this machine's NVIDIA GPU cannot be used: %s", cause)
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise UsageError(f"--device {name} is not one of auto, cpu, cuda and cuda:N")
    if not torch.cuda.is_available():
        cause = "no GPU is visible" if torch.version.cuda else "this torch was built without CUDA"
        cause = machine.why_unusable() or f"{cause}; use --device cpu"
        raise UsageError(f"--device {name} cannot be used: {cause}")
    number, count = int(index or 0), torch.cuda.device_count()
    if number >= count:
        raise UsageError(f"--device {name} does not exist: the last is cuda:{count - 1}")
    device = torch.device("cuda", number)
    try:
        # Triton, streams and graphs all use the current device.
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:  # It is full, or reserved, or this torch has no code for it.
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{device} cannot be used: {cause}; choose another --device") from error
    return device


def choose_dtype(asked: str, stored: str, device: torch.device) -> torch.dtype:
    """`auto` is the checkpoint's 16-bit format where the device multiplies it natively."""
    if asked != "auto":
        dtype: torch.dtype = getattr(torch, asked)
        return dtype
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if has_bf16 and stored != "float16" else torch.float16
    has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.bfloat16 if has_bf16 and stored == "bfloat16" else torch.float32


def create(
    name: str, device: torch.device, settings: Settings, shapes: Shapes, stored: str
) -> Kernels:
    """One back end, not yet checked, or `Unavailable`. `stored` is the weights' own format."""
    if settings.kv_cache_dtype == "auto":
        return _create(name, device, settings, shapes, stored)
    # On a CPU only the reference has it, and that is too slow to be chosen unasked.
    if name == "cpu" or (device.type == "cpu" and settings.attention_backend == "auto"):
        raise Unavailable(f"--kv-cache-dtype {settings.kv_cache_dtype} is for GPUs; leave it out")
    kernels = _create(name, device, settings, shapes, stored)
    kernels.cache_dtype = FP8
    return kernels


def _create(
    name: str, device: torch.device, settings: Settings, shapes: Shapes, stored: str
) -> Kernels:
    if name == "cpu":
        return _native(device, settings)
    if settings.quantization == "int8":
        raise Unavailable("--quantization int8 needs the cpu back end")
    if settings.deterministic and name != "triton":
        raise Unavailable("its sums depend on the batch, so it cannot honour --deterministic")
    dtype = choose_dtype(settings.dtype, stored, device)
    if name == "torch":
        return Kernels(device, dtype)
    if device.type == "cpu" and name == "triton" and interpreting():
        if settings.dtype == "bfloat16":
            raise Unavailable("Triton's interpreter computes bfloat16 wrongly; use --dtype float16")
        dtype = torch.float32 if settings.dtype == "auto" else dtype
    elif device.type == "cpu":
        interpreter = ", or TRITON_INTERPRET=1 to be interpreted" if name == "triton" else ""
        raise Unavailable(f"it needs an NVIDIA GPU{interpreter}")
    elif torch.cuda.get_device_capability(device) < (8, 0):
        raise Unavailable("it needs a GPU of compute capability 8.0 or later")
    if name == "triton":
        return _triton(device, dtype, settings.deterministic)
    return _flashinfer(device, dtype, shapes)


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter. It reads this once, when they are defined."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _native(device: torch.device, settings: Settings) -> Kernels:
    if device.type != "cpu":
        raise Unavailable("it needs --device cpu")
    products = "int8" if settings.quantization == "int8" else None
    kernels = cpu.create(settings.dtype, products, settings.deterministic)
    if kernels is None:
        raise Unavailable(NO_NATIVE_LIBRARY)
    return kernels


def _triton(device: torch.device, dtype: torch.dtype, deterministic: bool) -> Kernels:
    if find_spec("triton") is None:
        raise Unavailable("it is not installed")
    try:
        from vlserve.kernels.gpu.triton_backend import TritonKernels
    except ImportError as error:
        raise Broken(f"it does not import: {summarize(error)}") from error
    if deterministic and interpreting():
        from vlserve.kernels.gpu.interpreter import steady_products

        steady_products()
    return TritonKernels(device, dtype, deterministic)


def _flashinfer(device: torch.device, dtype: torch.dtype, shapes: Shapes) -> Kernels:
    if find_spec("flashinfer") is None:
        raise Unavailable("it is not installed; it comes with the `cuda` extra")
    if dtype == torch.float32:
        raise Unavailable("it needs --dtype bfloat16 or float16")
    if shapes.head_dim not in (64, 128, 256):
        raise Unavailable(f"it has no kernel for heads of size {shapes.head_dim}")
    try:
        from vlserve.kernels.gpu.flashinfer_backend import FlashInferKernels

        return FlashInferKernels(device, dtype)
    except Exception as error:  # Its import checks the toolkit, and raises more than ImportError.
        raise Broken(f"it does not start: {summarize(error)}") from error
