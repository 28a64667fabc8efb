# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Conversions for a KV cache of 8-bit floats: a sign, 4 bits of exponent and 3 of fraction.

Triton has that type only from compute capability 8.9, and its interpreter rounds it wrongly. So a
cache is written as bytes everywhere, and read as bytes wherever the type is missing.
"""

import triton
import triton.language as tl

from vlserve.kernels.quantized import LARGEST_FP8

LARGEST = tl.constexpr(LARGEST_FP8)
SMALLEST_NORMAL = tl.constexpr(2.0**-6)
NAN = tl.constexpr(0x7F)


@triton.jit
def stored(x, target):
    """`x` as the pointer `target` takes it. Bytes are rounded to even, and never overflow."""
    if target.dtype.element_ty == tl.uint8:
        wide = x.to(tl.float32)
        size = tl.minimum(tl.abs(wide), LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
        # Beside 2^14, a float32's last bit is worth 2^-9, as a subnormal's is.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        code = tl.where(wide == wide, tl.where(size < SMALLEST_NORMAL, subnormal, normal), NAN)
        x = (code | ((wide.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return x


@triton.jit
def load(pointers, mask, dtype: tl.constexpr):
    """From a cache of any format, with zeros where `mask` is false."""
    if pointers.dtype.element_ty == tl.uint8:
        code = tl.load(pointers, mask, 0).to(tl.uint16)
        bits = ((code & 0x80) << 8) | tl.where(code & 0x7F == NAN, 0x7E00, (code & 0x7F) << 7)
        # A float16's exponent is biased by 8 more.
        x = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    else:
        x = tl.load(pointers, mask, 0.0)
    return x.to(dtype)
