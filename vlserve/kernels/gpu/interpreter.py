"""Makes products in Triton's interpreter independent of the batch, as they are on a GPU."""

from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def steady_products() -> None:
    """Give a row of `tl.dot` the same result wherever it sits in its tile.

    The interpreter uses BLAS, whose order of summation differs from row to row. Summed in float64,
    those differences are rounded away.
    """

    def create_dot(builder: Any, left: Any, right: Any, total: Any, *options: Any) -> Any:
        product = np.matmul(left.data, right.data, dtype=np.float64) + total.data
        return TensorHandle(product.astype(total.data.dtype), total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot
