"""Load a native library, and mirror the types of native/abi.h."""

import ctypes
import logging
from ctypes import POINTER, Structure, c_float, c_int, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path

# First, so that the library binds to the OpenMP runtime that torch brings, and shares its threads.
import torch  # noqa: F401

log = logging.getLogger(__name__)

ABI_VERSION = 7
INSTRUCTION_SETS = ("avx512", "avx2")
FOLDER = Path(__file__).parent / "native"
LARGEST_HEAD = 256
LEAST_GROUP, MOST_GROUP = 32, 128  # of codes that share a scale
MOST_TAPS = 8
SHELF = 16  # a cache's memory comes in this many blocks
STATE_MULTIPLE = 32
# Rounding lengthens a row. Past this many inputs, an integer sum could leave its 32 bits.
MOST_INPUTS = 2**18
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4, "sigmoid": 5}

Tick = ctypes.CFUNCTYPE(None)


class Status(IntEnum):
    OK = 0
    NO_MEMORY = 1
    BAD_BATCH = 2


class Format(IntEnum):
    FLOAT32 = 0
    FLOAT32_FROM_BFLOAT16 = 1
    BFLOAT16 = 2
    INT16 = 3
    INT8 = 4
    CODES_4 = 5
    CODES_8 = 6


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Context(Structure):
    _fields_ = [("threads", c_int), ("tick", Tick), ("tick_seconds", c_float)]


class Linear(Structure):
    _fields_ = [("data", c_void_p), *_fields(c_int, "inputs outputs gated format group")]


class Source(Structure):
    _fields_ = [("weight", c_void_p), ("bfloat16", c_int), *_fields(c_void_p, "bias scales zeros")]


class Norm(Structure):
    _fields_ = [("weight", c_void_p), ("bias", c_void_p), ("eps", c_float)]


class Heads(Structure):
    _fields_ = _fields(c_int, "queries kv dim") + _fields(Norm, "q_norm k_norm")


class DeltaRule(Structure):
    _fields_ = [
        *_fields(c_void_p, "taps rates rate_bias"),
        ("norm", Norm),
        *_fields(c_int, "key_heads value_heads key_dim value_dim tap_count"),
    ]


class Router(Structure):
    _fields_ = [("linear", Linear), *_fields(c_int, "chosen shared")]


class Layer(Structure):
    _fields_ = [
        *_fields(Norm, "mixer_norm mlp_norm"),
        *_fields(Linear, "qkv out up down gate"),
        ("heads", Heads),
        ("rule", DeltaRule),
        ("router", Router),
        ("activation", c_int),
        *_fields(Norm, "out_norm down_norm"),
    ]


class Cache(Structure):
    _fields_ = _fields(c_void_p, "keys values") + _fields(c_int, "blocks block_size narrow")


class State(Structure):
    _fields_ = [*_fields(c_void_p, "windows matrices"), ("slots", c_int)]


class Kept(Structure):
    _fields_ = [("cache", Cache), ("state", State)]


class Batch(Structure):
    _fields_ = [
        *_fields(c_void_p, "query_starts lengths tables slots states cos sin"),
        *_fields(c_int, "seqs tokens table_width first_wanted"),
    ]


# What follows the context in each function that returns a Status. Structures go by reference.
SIGNATURES: dict[str, list[type]] = {
    "vl_pack": [Source, Linear],
    "vl_linear": [c_void_p, c_int, Linear, c_int, c_void_p],
    "vl_norm": [c_void_p, c_int, c_int, Norm, c_void_p],
    "vl_row_sums": [c_void_p, c_int, c_int, c_void_p],
    "vl_argmax": [c_void_p, c_int, c_int, c_void_p],
    "vl_mask": [c_void_p, c_int, c_void_p, c_int, c_void_p],
    "vl_rotate_and_cache": [c_void_p, Heads, Cache, Batch, c_void_p],
    "vl_paged_attention": [c_void_p, Heads, Cache, Batch, c_void_p],
    "vl_vision_attention": [c_void_p, Heads, Batch, c_int, c_void_p],
    "vl_vision_block": [c_void_p, Layer, Batch, c_int],
    "vl_delta_rule": [c_void_p, DeltaRule, State, Batch, c_void_p],
    "vl_experts": [c_void_p, c_int, Router, Linear, Linear, c_void_p],
    "vl_decoder": [c_void_p, Layer, Kept, c_int, c_int, Batch],
}


@cache
def load(instruction_set: str) -> ctypes.CDLL | None:
    """None if it is not built, or not for this processor."""
    path = FOLDER / f"lib{instruction_set}.so"
    if not path.exists():
        return None
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        log.warning("the %s kernels do not load: %s", instruction_set, error)
        return None
    if library.vl_abi_version() != ABI_VERSION:
        log.warning("%s was built from other sources; install vlserve again", path)
        return None
    for name, kinds in SIGNATURES.items():
        getattr(library, name).argtypes = [
            POINTER(kind) if issubclass(kind, Structure) else kind for kind in [Context, *kinds]
        ]
    library.vl_packed_bytes.argtypes = [POINTER(Linear)]
    library.vl_packed_bytes.restype = c_int64
    return library if library.vl_supported() else None
