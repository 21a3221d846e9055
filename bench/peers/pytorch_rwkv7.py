"""The ways to do rwkv7 and its block: flash-linear-attention's on a GPU, and a PyTorch loop on the CPU."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from peer import Call, Case
from pytorch_graph import as_graph
from pytorch_layers import Layer


def draw_inputs(shape: tuple[int, ...], like: Tensor, *, has_strong_decays: bool) -> list[Tensor]:
    """r, w, k, v, a and b, as in bench/ops/rwkv7.cpp."""

    def normal(deviation: float = 1) -> Tensor:
        return like.new_empty(shape).normal_(std=deviation)

    w = like.new_empty(shape).uniform_(-50, 0) if has_strong_decays else -0.6065 * normal().sigmoid()
    kappa = functional.normalize(normal(), dim=-1)
    return [normal(0.5), w, normal(0.5), normal(0.5), -kappa, kappa * normal().sigmoid()]


def loop(inputs: list[Tensor], state: Tensor | None = None) -> Tensor:
    """A token at a time, in f32, with the two outer products as one `baddbmm`."""
    batch, length, heads, width = inputs[0].shape
    r, w, k, v, a, b = (x.float().transpose(0, 1).reshape(length, -1, 1, width) for x in inputs)
    s = r.new_zeros(batch * heads, width, width) if state is None else state.flatten(0, 1)
    outputs = []
    for r_t, decay, v_t, a_t, b_and_k in zip(r, w.exp().mT, v, a, torch.cat([b, k], 2).mT, strict=True):
        s = (s * decay).baddbmm_(b_and_k, torch.cat([torch.bmm(a_t, s), v_t], 1))
        outputs.append(torch.bmm(r_t, s))
    return torch.stack(outputs).view(length, batch, heads, width).transpose(0, 1).to(inputs[0].dtype)


def fla_ways(
    case: Case, layer: Layer, inputs: list[Tensor], state: Tensor | None, lengths: list[int]
) -> list[Call]:
    from fla.ops.rwkv7 import chunk_rwkv7, fused_recurrent_rwkv7

    options = {"scale": 1.0, "initial_state": state, "output_final_state": state is not None}

    def way(name: str, function: Callable[..., tuple[Tensor, ...]], **own: object) -> Call:
        return layer.way(f"fla {name}", lambda: function(*inputs, **options, **own)[0])

    # That kernel has no backward.
    if inputs[0].size(1) == 1 and "forward" in case["switches"]:
        return [way("fused_recurrent", fused_recurrent_rwkv7)]
    if lengths:
        starts = torch.tensor([0, *accumulate(lengths)])
        options |= {"cu_seqlens": starts.to(inputs[0].device), "cu_seqlens_cpu": starts}
    if case["variant"] == "strong":
        return [way(f"chunks of {size}", chunk_rwkv7, chunk_size=size) for size in (64, 16)]
    return [way("safe_gate", chunk_rwkv7, chunk_size=64, safe_gate=True, lower_bound=-0.61)]


def calls_for(case: Case, like: Tensor) -> list[Call]:
    batch, length, heads, width = case["shape"].values()
    lengths = [size for size in case["group_sizes"] if size > 0]
    shape = (1, sum(lengths), heads, width) if lengths else (batch, length, heads, width)
    inputs = draw_inputs(shape, like, has_strong_decays=case["variant"] == "strong")
    state = (
        torch.randn(batch, heads, width, width, device=like.device) if case["variant"] == "cached" else None
    )
    layer = Layer(case, inputs if state is None else [*inputs, state], torch.randn_like(inputs[0]))
    if like.is_cuda:
        calls = fla_ways(case, layer, inputs, state, lengths)
        return [*calls, *map(as_graph, calls)]

    def loop_over_sequences() -> Tensor:
        parts = zip(*(x.split(lengths, 1) for x in inputs), strict=True)
        return torch.cat([loop(list(part)) for part in parts], 1)

    return [layer.way("loop", loop_over_sequences if lengths else lambda: loop(inputs, state))]


def block_calls_for(case: Case, like: Tensor) -> list[Call]:
    """fla's layer, whose kernels need a GPU. Its low-rank maps have the same ranks as backreel's."""
    if not like.is_cuda:
        return []
    from fla.layers.rwkv7 import RWKV7Attention

    batch, length, heads, width = case["shape"].values()
    with like.device:
        block = RWKV7Attention(
            hidden_size=heads * width, head_dim=width, layer_idx=1, num_hidden_layers=2, fuse_norm=True
        )
    block.to(like)
    for name, parameter in block.named_parameters():
        if name.endswith(".weight") and parameter.dim() == 2:
            torch.nn.init.normal_(parameter, std=parameter.size(1) ** -0.5)
    x, v_first, dy = (like.new_empty(batch, length, heads * width).normal_() for _ in range(3))
    layer = Layer(case, [x, v_first, *block.parameters()], dy / 16)
    eager = layer.way("fla RWKV7Attention", lambda: block(x, v_first=v_first)[0])
    return [eager, as_graph(eager)]
