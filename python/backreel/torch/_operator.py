"""Registers a kernel with torch.library."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from backreel._core import Error, OutOfMemory, torch_kernels

if torch.torch_version.TorchVersion(torch.__version__) < (2, 11):
    raise ImportError(f"backreel.torch needs PyTorch 2.11 or later, but this is {torch.__version__}")

Outputs = tuple[Tensor | None, ...]
Context = Any  # What autograd hands to `save` and `backward`.
Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("backreel", "DEF")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list})


def operator(
    schema: str,
    *,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Outputs] | None = None,
) -> Callable[[Callable[..., Outputs]], Operator]:
    """Turns a function that allocates an operator's outputs into that operator.

    The function is also the fake kernel, so the two cannot disagree. The kernel of the same name fills the outputs.
    It takes slices of shapes, so that a wrong rank reaches the kernel's own check, and passes `size` by name, which
    PyTorch parses faster. `save` takes the context, the
    outputs and the arguments. `backward` may leave out the last arguments' gradients.
    """
    name, parameters = schema.split(")")[0].split("(")
    kernel = getattr(torch_kernels, name)
    # A last parameter of one of these names only chooses the outputs, so the kernel does not take it.
    arity = parameters.count(",") + (not parameters.endswith(("keeps", "needs", "output_cache")))
    is_single = schema.endswith("-> Tensor")
    if name.endswith("_backward"):
        backward = _refuse_second_derivative

    def register(allocate: Callable[..., Outputs]) -> Operator:
        def run(*arguments: Any) -> Any:
            outputs = allocate(*arguments)
            try:
                kernel(outputs, *arguments[:arity])
            except OutOfMemory as error:
                raise torch.OutOfMemoryError(str(error)) from None
            return outputs[0] if is_single else outputs

        def fake(*arguments: Any) -> Any:
            outputs = allocate(*arguments)
            return outputs[0] if is_single else outputs

        def setup_context(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
            if not is_single:
                ctx.set_materialize_grads(False)
            if save is not None:
                save(ctx, output, *inputs)

        def forward(ctx: Context, *arguments: Any) -> Any:
            output = run(*arguments)
            setup_context(ctx, arguments, output)
            return output

        def gradients(ctx: Context, *grads: Tensor | None) -> Outputs:
            assert backward is not None
            given = backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
            return (*given, *[None] * (len(ctx.needs_input_grad) - len(given)))

        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        for device in ("CPU", "CUDA"):
            _LIBRARY.impl(name, run, device)
        registered = getattr(torch.ops.backreel, name).default
        torch.library.register_fake(registered, fake, lib=_LIBRARY)
        if backward is not None:
            torch.library.register_autograd(registered, gradients, setup_context=setup_context, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(f"backreel_{name}", (torch.autograd.Function,), methods)
        # Function's own `apply` only adds support for the transforms that `_needs_dispatcher` rules out.
        recorded = super(torch.autograd.Function, function).apply  # type: ignore[attr-defined]

        # The dispatcher's round trips through Python take longer than a small kernel, so eager calls skip it.
        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling() or _needs_dispatcher(arguments):
                return registered(*arguments)
            if backward is not None and torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
                return recorded(*arguments)
            return run(*arguments)

        return call

    return register


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether a subclass, a mode, a transform, a tracer or the profiler must see the call."""
    first = arguments[0]
    return bool(
        not _PLAIN_TYPES.issuperset(map(type, arguments))
        or type(first) not in (Tensor, torch.nn.Parameter)
        or not (first.is_cuda or first.is_cpu)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def _refuse_second_derivative(_ctx: Context, *_grads: Tensor | None) -> NoReturn:
    raise Error("backward: backreel's ops have first-order gradients only")


def is_tracked(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def gradients_like(needs: Sequence[bool], *inputs: Tensor | None) -> Outputs:
    return tuple(
        dense_like(x) if need and x is not None else None for need, x in zip(needs, inputs, strict=True)
    )


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def refuse(function: str, **unsupported: bool) -> None:
    """For the arguments of another library's function that are marked as given."""
    for name, is_given in unsupported.items():
        if is_given:
            raise NotImplementedError(
                f"{function}: backreel does not support {name}. Leave it at its default"
            )
