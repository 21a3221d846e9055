"""Registers a kernel with torch.library."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from backreel._core import Error, OutOfMemory, _torch_kernels, empty_cache, set_out_of_memory_handler

if torch.__version__ < "2.11":  # It compares as a version.
    raise ImportError(f"backreel.torch needs PyTorch 2.11 or later, but this is {torch.__version__}")

set_out_of_memory_handler(torch.cuda.empty_cache)

Outputs = tuple[Tensor | None, ...]
Context = Any  # What autograd hands to `save` and `backward`.
Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("backreel", "DEF")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None), bool, int, float, str, list})


def operator(
    schema: str,
    *,
    results: int | None = None,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Outputs] | None = None,
) -> Callable[[Callable[..., Outputs]], Operator]:
    """Turns a function that allocates an operator's outputs into a call of that operator.

    The function is also the fake kernel, so the two cannot disagree. The C++ kernel of the same name
    fills the outputs. If only the first few are `results`, the rest are kept for backward. `save` takes
    the context, the outputs and the arguments. `backward` takes the context and the results' gradients.
    """
    name, parameters = schema.split(")")[0].split("(")
    kernel = getattr(_torch_kernels, name)
    has_keeps = parameters.endswith("keeps")
    # A last parameter of one of these names only chooses the outputs, so the kernel does not take it.
    arity = parameters.count(",") + (not parameters.endswith(("keeps", "needs", "output_cache")))
    output_count = schema.split("->")[1].count("Tensor")
    result_count = results or output_count
    # One tensor stands alone, in the operator's outputs as in a call's results.
    as_outputs, as_results = (itemgetter(0 if n == 1 else slice(n)) for n in (output_count, result_count))
    if name.endswith("_backward"):
        backward = _refuse_second_derivative

    def register(allocate: Callable[..., Outputs]) -> Operator:
        def run(arguments: Sequence[Any]) -> Outputs:
            try:
                outputs = allocate(*arguments)
            except torch.OutOfMemoryError:
                empty_cache(str(arguments[0].device))
                outputs = allocate(*arguments)
            except (AttributeError, IndexError, RuntimeError, ValueError):
                # The arguments do not fit. The kernel's own checks say how.
                kernel((arguments[0].new_empty(0),) * output_count, *arguments[:arity])
                raise
            try:
                kernel(outputs, *arguments[:arity])
            except OutOfMemory as error:
                raise torch.OutOfMemoryError(str(error)) from None
            return outputs

        def prepare(ctx: Context, outputs: Outputs, arguments: Sequence[Any]) -> None:
            if save is not None:
                save(ctx, outputs, *arguments)
            if result_count > 1:
                ctx.set_materialize_grads(False)

        def setup_context(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
            outputs = output if output_count > 1 else (output,)
            ctx.mark_non_differentiable(*[kept for kept in outputs[result_count:] if kept is not None])
            ctx.set_materialize_grads(False)
            prepare(ctx, outputs, inputs)
            ctx.has_kept_nothing = has_keeps and not inputs[-1]

        def forward(ctx: Context, *arguments: Any) -> Any:
            outputs = run(arguments)
            prepare(ctx, outputs, arguments)
            return as_results(outputs)

        def gradients(ctx: Context, *grads: Tensor | None) -> Outputs:
            assert backward is not None
            if getattr(ctx, "has_kept_nothing", False):
                raise Error(f"{name}: it was traced with no input that requires grad, so it has no backward")
            grads = grads[:result_count]
            given = backward(ctx, *grads) if any(grad is not None for grad in grads) else ()
            return (*given, *[None] * (len(ctx.needs_input_grad) - len(given)))

        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        for device in ("CPU", "CUDA"):
            _LIBRARY.impl(name, lambda *arguments: as_outputs(run(arguments)), device)
        registered = getattr(torch.ops.backreel, name).default
        torch.library.register_fake(registered, lambda *given: as_outputs(allocate(*given)), lib=_LIBRARY)
        if backward is not None:
            torch.library.register_autograd(registered, gradients, setup_context=setup_context, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
        function: Any = type(f"backreel_{name}", (torch.autograd.Function,), methods)
        # Function's own `apply` only adds support for the transforms that `_needs_dispatcher` rules out.
        recorded = super(torch.autograd.Function, function).apply

        # The dispatcher's round trips through Python outlast a small kernel, so a plain call skips it.
        def call(*arguments: Any) -> Any:
            if is_compiling() or _needs_dispatcher(arguments):
                if forward_ad._current_level >= 0:
                    _refuse_tangents(name, arguments)
                output = registered(*arguments)
                if output_count == 1:
                    return output
                return output[0] if result_count == 1 else output[:result_count]
            if (has_keeps and arguments[-1]) or (
                backward is not None and is_grad_enabled() and _any_requires_grad(*arguments)
            ):
                return recorded(*arguments)
            return as_results(run(arguments))

        return call

    return register


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether a subclass, another device, a mode, a transform, a tracer or the profiler must see the call."""
    first = arguments[0]
    return bool(
        not _PLAIN_TYPES.issuperset(map(type, arguments))
        or not (getattr(first, "is_cuda", False) or getattr(first, "is_cpu", False))
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or _profiler_enabled()
    )


def _refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    """PyTorch would drop them."""
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments):
        raise Error(f"{name}: backreel's ops have no forward-mode gradients")


def _refuse_second_derivative(_ctx: Context, *_grads: Tensor | None) -> NoReturn:
    raise Error("backward: backreel's ops have first-order gradients only")


def is_tracked(*tensors: Tensor | None) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The operands of a product, as torch.autocast casts those of a matmul."""
    if not _is_any_autocast_enabled() or not torch.is_autocast_enabled(kind := tensors[0].device.type):
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return tuple(
        x.to(dtype) if x.is_floating_point() and x.dtype is not torch.float64 else x for x in tensors
    )


def new(like: Tensor, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(size=sizes, dtype=dtype)  # PyTorch parses a size faster by name.


def dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def gradients_like(needs: Sequence[bool], *inputs: Tensor | None) -> Outputs:
    pairs = zip(needs, inputs, strict=True)
    return tuple([dense_like(x) if need and x is not None else None for need, x in pairs])


def wide_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def unsupported(function: str, **arguments: object) -> NotImplementedError:
    """For arguments of another library's function, some of which are set."""
    names = ", ".join(name for name, value in arguments.items() if value is not None and value is not False)
    return NotImplementedError(f"{function}: backreel does not support {names}. Pass only the defaults")
