"""Types for annotations."""

from typing import Any, Protocol


class Array(Protocol):
    """A Tensor, or an array of any library that speaks DLPack, such as NumPy, PyTorch, JAX or CuPy."""

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __dlpack_device__(self) -> Any: ...
