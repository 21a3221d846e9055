"""PyTorch's way to do each case that the benchmark announces."""

from itertools import accumulate, pairwise

import torch

import pytorch_layers
import pytorch_model
import pytorch_moe
import pytorch_rwkv7
import pytorch_search
from peer import FLOOR, Call, Case, in_one_line

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def calls_for(case: Case, device: torch.device) -> list[Call]:
    """Makes the case's data. All that is prepared here goes untimed."""
    torch.backends.cuda.matmul.allow_tf32 = "allow-tf32" in case["switches"]
    like = torch.empty(0, dtype=DTYPES[case["dtype"]], device=device)
    return OPS[case["op"]](case, like)


def randn(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return like.new_empty(shape).normal_()


def gmm(case: Case, like: torch.Tensor) -> list[Call]:
    groups, rows, k, n = case["shape"].values()
    trans_b = "trans-b" in case["switches"]
    a, dy = randn(like, rows, k), randn(like, rows, n)
    b = randn(like, groups, n, k).transpose(-2, -1) if trans_b else randn(like, groups, k, n)
    b_transposed = b.transpose(-2, -1)
    db_left, db_right = (dy.t(), a) if trans_b else (a.t(), dy)
    ends = list(accumulate(case["group_sizes"]))
    offsets = torch.tensor(ends, dtype=torch.int32, device=like.device)

    def grouped() -> object:
        return (
            torch._grouped_mm(a, b, offsets),
            torch._grouped_mm(dy, b_transposed, offsets),
            torch._grouped_mm(db_left, db_right, offsets),
        )

    grouped_call = Call("both", "_grouped_mm", grouped)
    if like.is_cuda and like.dtype == torch.bfloat16:
        return [grouped_call]

    out, da = torch.empty_like(dy), torch.empty_like(a)
    db = like.new_empty(groups, db_left.size(0), db_right.size(1))
    gemms = []
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        gemms += [
            (a[start:end], b[group], out[start:end]),
            (dy[start:end], b_transposed[group], da[start:end]),
            (db_left[:, start:end], db_right[start:end], db[group]),
        ]

    def loop() -> None:
        for left, right, result in gemms:
            torch.mm(left, right, out=result)

    # Only bf16 has a grouped kernel, so for f16 a loop that knows the sizes may be the faster.
    loop_call = Call("both", "loop of mm", loop)
    return [grouped_call, loop_call] if like.is_cuda and like.dtype == torch.float16 else [loop_call]


def token_shift(case: Case, like: torch.Tensor) -> list[Call]:
    batch, tokens, width = case["shape"].values()
    packed, cached = "packed" in case["variant"], "cached" in case["variant"]
    lengths = torch.tensor(case["group_sizes"] if packed else [tokens] * batch, device=like.device)
    x = randn(like, batch, tokens, width).requires_grad_()
    cache = randn(like, len(lengths), width).requires_grad_()
    filled = lengths.nonzero().squeeze(1)
    last_tokens = lengths.cumsum(0)[filled] - 1
    first_tokens = last_tokens + 1 - lengths[filled]

    def shift_batch() -> list[torch.Tensor]:
        if not cached:
            return [torch.nn.functional.pad(x, (0, 0, 1, -1)) - x]
        return [torch.cat([cache.unsqueeze(1), x[:, :-1]], dim=1) - x, x[:, -1].clone()]

    def shift_packed() -> list[torch.Tensor]:
        rows = x.view(-1, width)
        previous = rows.roll(1, dims=0)
        if not cached:
            return [previous.index_fill_(0, first_tokens, 0) - rows]
        return [
            previous.index_copy_(0, first_tokens, cache.index_select(0, filled)) - rows,
            cache.index_copy(0, filled, rows.index_select(0, last_tokens)),
        ]

    forward = shift_packed if packed else shift_batch
    outputs = forward()
    grads = [torch.randn_like(output) for output in outputs]

    def backward() -> object:
        return torch.autograd.grad(outputs, [x, cache] if cached else [x], grads, retain_graph=True)

    return [Call("forward", "eager", forward), Call("backward", "autograd", backward)]


def topk(case: Case, like: torch.Tensor) -> list[Call]:
    rows, length, k = case["shape"].values()
    scores = randn(like, rows, length)
    match case["variant"]:
        case "sorted":
            scores.copy_(torch.linspace(-1, 1, length, device=like.device))
        case "constant":
            scores.fill_(1)
        case "half-zero":
            scores.relu_()
        case "offset":
            scores.uniform_(1000, 1001)
        case "stepped":
            scores.copy_(scores[:, ::64].repeat_interleave(64, dim=1)[:, :length])
        case "causal":
            # torch.topk has no windows, so scores outside them are masked.
            ends = (torch.arange(1, rows + 1, device=like.device) * length + rows - 1) // rows
            scores.masked_fill_(torch.arange(length, device=like.device) >= ends.unsqueeze(1), -torch.inf)
        case "interleaved":
            scores = scores.view(-1, length, 4)
    best_first = case["variant"] == "best-first"
    select = Call("forward", "topk", lambda: torch.topk(scores, k, dim=1, sorted=best_first))
    return [select] if case["variant"] == "causal" else [select, Call(FLOOR, "sum", scores.sum)]


def step(case: Case, like: torch.Tensor) -> list[Call]:
    size = pytorch_model.Size(**case["shape"])
    batches = pytorch_model.draw_batches(size, like.device)

    def prepare(name: str, *, captured: bool = False, compiled: bool = False) -> Call:
        pass_name = "captured" if captured else "eager"
        try:
            trainer = pytorch_model.Trainer(size, batches, like, captured=captured, compiled=compiled)
        except Exception as error:
            return Call(pass_name, name, lambda: None, error=in_one_line(error))
        return Call(pass_name, name, trainer.step, trainer.extra_fields)

    calls = [prepare("eager")]
    if like.is_cuda:
        calls += [prepare("graph", captured=True), prepare("compiled + graph", captured=True, compiled=True)]
    return calls


def model(case: Case, like: torch.Tensor) -> list[Call]:
    # The other ops need not wait for transformers to load, or have it at all.
    import pytorch_published_calls

    return pytorch_published_calls.calls_for(case, like)


def tape(case: Case, like: torch.Tensor) -> list[Call]:
    ops, elements = case["shape"].values()
    x, dy = randn(like, elements).requires_grad_(), randn(like, elements)
    w = torch.full_like(dy, 1.0001, requires_grad=case["variant"] == "tracked")
    factor = 1.0001 if case["variant"] == "scalar" else w

    def both() -> None:
        y = x
        for _ in range(ops):
            y = y * factor
        y.backward(dy)
        x.grad = w.grad = None

    return [Call("both", "eager", both)]


OPS = {
    "gmm": gmm,
    "moe": pytorch_moe.calls_for,
    "token_shift": token_shift,
    "rwkv7": pytorch_rwkv7.calls_for,
    "rwkv7_block": pytorch_rwkv7.block_calls_for,
    "topk": topk,
    "nearest": pytorch_search.nearest,
    "knn": pytorch_search.knn,
    "knn_index": pytorch_search.knn,
    "kmeans": lambda case, like: [],
    "attention": pytorch_layers.attention,
    "indexer": lambda case, like: [],
    "sparse_attention": lambda case, like: [],
    "head": pytorch_layers.head,
    "linear": pytorch_layers.linear,
    "model": model,
    "step": step,
    "tape": tape,
}
