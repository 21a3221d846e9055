"""PyTorch's ways to do the cases of a model's layers: attention, head and linear."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import accumulate

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from peer import Call, Case, Json, in_one_line
from pytorch_graph import as_graph
from pytorch_loss import chunked_loss, padded

Forward = Callable[[], torch.Tensor]
Settings = Callable[[], AbstractContextManager[object]]


class Layer:
    """A case's inputs, and the gradient of its result unless forward runs alone."""

    def __init__(self, case: Case, inputs: list[torch.Tensor], dy: torch.Tensor) -> None:
        self._has_backward = "forward" not in case["switches"]
        self._inputs = [tensor.requires_grad_(self._has_backward) for tensor in inputs]
        self._dy = dy

    def way(self, name: str, forward: Forward, settings: Settings = nullcontext) -> Call:
        def both() -> object:
            out = forward()
            return torch.autograd.grad(out, self._inputs, self._dy.to(out.dtype))

        pass_name, run = ("both", both) if self._has_backward else ("forward", forward)
        return self.call(pass_name, name, run, settings)

    def call(
        self, pass_name: str, name: str, run: Callable[[], object], settings: Settings = nullcontext
    ) -> Call:
        return Call(pass_name, name, run, partial(self._memory_of, run, settings), settings=settings)

    def _memory_of(self, run: Callable[[], object], settings: Settings) -> Json:
        if not self._dy.is_cuda:
            return {}
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with settings():
            run()
        held = sum(tensor.nbytes for tensor in self._inputs) + self._has_backward * self._dy.nbytes
        return {"memory_mib": {"peak": (torch.cuda.max_memory_allocated() - before + held) / 2**20}}


@contextmanager
def attention_backend(backend: SDPBackend, *, deterministic: bool = False) -> Iterator[None]:
    torch.use_deterministic_algorithms(deterministic)
    # That mode would also fill every new tensor with NaN, which is no part of attention.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined, unused-ignore]
    try:
        with sdpa_kernel(backend):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


FLASH: dict[str, Settings] = {
    "flash": partial(attention_backend, SDPBackend.FLASH_ATTENTION),
    "deterministic flash": partial(attention_backend, SDPBackend.FLASH_ATTENTION, deterministic=True),
}
FUSED: dict[str, Settings] = {"cuDNN": partial(attention_backend, SDPBackend.CUDNN_ATTENTION), **FLASH}


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool, scale: float | None = None
) -> torch.Tensor:
    """In backreel's layout. PyTorch's is_causal aligns the starts of queries and keys, not their ends."""
    queries, keys = q.size(1), k.size(1)
    return functional.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=causal_lower_right(queries, keys) if causal and 1 < queries < keys else None,
        is_causal=causal and queries == keys,
        scale=scale,
        enable_gqa=True,
    ).transpose(1, 2)


def attention(case: Case, like: torch.Tensor) -> list[Call]:
    batch, queries, keys, heads, groups, width = case["shape"].values()
    lengths = [length for length in case["group_sizes"] if length > 0]
    if lengths:
        batch, queries, keys = 1, sum(lengths), sum(lengths)
    q, dy = (like.new_empty(batch, queries, heads, width).normal_() for _ in range(2))
    k, v = (like.new_empty(batch, keys, groups, width).normal_() for _ in range(2))
    layer = Layer(case, [q, k, v], dy)
    has_fused_backends = like.is_cuda and like.dtype != torch.float32
    backends: dict[str, Settings] = FUSED if has_fused_backends else {"default": nullcontext}
    if not lengths:
        whole = partial(attend, q, k, v, causal=case["variant"] != "full")
        calls = [layer.way(name, whole, settings) for name, settings in backends.items()]
        return [*calls, as_graph(calls[0])] if has_fused_backends else calls

    def loop() -> torch.Tensor:
        parts = zip(*(tensor.split(lengths, 1) for tensor in (q, k, v)), strict=True)
        return torch.cat([attend(*part, causal=True) for part in parts], 1)

    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=like.device)

    def packed() -> torch.Tensor:
        tokens, longest = [tensor.squeeze(0) for tensor in (q, k, v)], max(lengths)
        flash = torch.ops.aten._flash_attention_forward
        return flash(*tokens, starts, starts, longest, longest, 0.0, True, False)[0].unsqueeze(0)

    if not has_fused_backends:
        return [layer.way("loop of default", loop)]
    calls = [layer.way(name, packed, settings) for name, settings in FLASH.items()]
    looped = layer.way("loop of cuDNN", loop, FUSED["cuDNN"])
    return [looped, as_graph(looped), *calls]


def head(case: Case, like: torch.Tensor) -> list[Call]:
    tokens, width, classes = case["shape"].values()
    x, weight = like.new_empty(tokens, width).normal_(), like.new_empty(classes, width).normal_(std=0.02)
    targets = torch.randint(classes, (tokens,), device=like.device)
    layer = Layer(case, [x, weight], like.new_ones((), dtype=torch.float32))
    calls = [
        layer.way("eager", lambda: functional.cross_entropy(functional.linear(x, weight).float(), targets))
    ]
    if not like.is_cuda:
        return calls
    # A function may be compiled for only a few shapes.
    torch.compiler.reset()
    calls.append(
        layer.call("both", "compiled, in chunks", partial(chunked_loss, x, padded(weight), targets, classes))
    )
    try:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy
    except ImportError as error:
        return [*calls, Call("both", "Liger", lambda: None, error=in_one_line(error))]
    return [*calls, layer.way("Liger", lambda: liger_fused_linear_cross_entropy(x, weight, targets))]


def linear(case: Case, like: torch.Tensor) -> list[Call]:
    rows, inputs, outputs = case["shape"].values()
    out_first = case["variant"] == "out-in"
    x, dy = like.new_empty(rows, inputs).normal_(), like.new_empty(rows, outputs).normal_()
    weight = like.new_empty((outputs, inputs) if out_first else (inputs, outputs)).normal_(std=inputs**-0.5)
    product = functional.linear if out_first else torch.matmul
    return [Layer(case, [x, weight], dy).way("eager", lambda: product(x, weight))]
