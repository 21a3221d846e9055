"""Tensors from Python's own values."""

from collections.abc import Sequence
from typing import Any

import numpy

from backreel._core import Device, DType, Tensor, empty, f32, f64, from_dlpack


def tensor(
    values: Any,
    shape: Sequence[int] | None = None,
    *,
    dtype: DType | str | None = None,
    device: Device | str = "cpu",
    requires_grad: bool = False,
) -> Tensor:
    """A copy of an array, a number or nested lists. Python's floats become f32 unless `dtype` is given."""
    has_dtype = hasattr(values, "dtype")
    if isinstance(values, numpy.ndarray | numpy.generic) or not hasattr(values, "__dlpack__"):
        values = numpy.array(values, order="C")
    source = from_dlpack(values).detach()
    if dtype is None:
        dtype = f32 if source.dtype == f64 and not has_dtype else source.dtype
    if shape is not None:
        source = source.reshape(shape)
    return empty(source.shape, dtype=dtype, device=device).copy_(source).set_requires_grad(requires_grad)
