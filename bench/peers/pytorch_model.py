"""The language model of examples/train_language_model in PyTorch, and three ways to run its training step."""

import gc
import math
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

VOCABULARY = 256
MIB = 1 << 20

# As in bench/ops/step.cpp and step_batches.cpp.
RATE, WARM_UP_STEPS, UNTIMED_STEPS = 1e-3, 30, 3
BATCHES, LETTERS, WORDS, WORD_LENGTH = 64, 64, 1024, 4


class Size(NamedTuple):
    width: int
    layers: int
    experts: int
    hidden: int
    batch: int
    length: int


def draw_batches(size: Size, device: torch.device) -> list[Tensor]:
    """Each is [2, batch, length]: bytes, and the bytes after them."""

    def draw_by_zipf(choices: int, count: int) -> Tensor:
        return torch.multinomial(1 / torch.arange(1, choices + 1), count, replacement=True)

    length = BATCHES * size.batch * (size.length + 1)
    spellings = draw_by_zipf(LETTERS, WORDS * WORD_LENGTH).view(WORDS, WORD_LENGTH)
    text = spellings[draw_by_zipf(WORDS, length // WORD_LENGTH + 1)].flatten()[:length]
    windows = text.view(BATCHES, size.batch, size.length + 1)
    return [torch.stack([batch[:, :-1], batch[:, 1:]]).to(device) for batch in windows]


def draw_weights(size: Size, device: torch.device) -> list[Tensor]:
    """In f32, and in the order of lm::Model::parameters()."""
    width, layers, experts, hidden, _, _ = size

    def gain() -> Tensor:
        return torch.ones(width, device=device)

    def matrix(*shape: int, scale: float = 1) -> Tensor:
        return torch.randn(shape, device=device).mul_(scale / math.sqrt(shape[-2]))

    weights = [torch.randn(VOCABULARY, width, device=device)]
    for _ in range(layers):
        weights += [gain(), torch.linspace(0, 1, width, device=device), matrix(width, width, scale=0.5)]
        weights += [gain(), matrix(width, experts)]
        weights += [matrix(experts, width, hidden), matrix(experts, hidden, width, scale=0.5)]
    return [weight.requires_grad_() for weight in [*weights, gain(), matrix(width, VOCABULARY)]]


class TakeRows(torch.autograd.Function):  # type: ignore[misc]
    """x[index], where `copies` lists in order the places that each row of x goes to.

    With these backward is a gather too. PyTorch's own rule would sort the index, or add atomically.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, index: Tensor, copies: Tensor) -> Tensor:  # noqa: ANN401
        context.save_for_backward(copies)
        context.rows = x.size(0)
        return x.index_select(0, index)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # noqa: ANN401
        (copies,) = context.saved_tensors
        grads = grad.index_select(0, copies)
        if grads.size(0) != context.rows:
            grads = grads.view(context.rows, -1, grads.size(1)).sum(1)
        return grads, None, None


def has_grouped_kernel(like: Tensor) -> bool:
    return bool(like.is_cuda and like.dtype == torch.bfloat16)


def gmm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if has_grouped_kernel(rows):
        return torch._grouped_mm(rows, matrices, ends)
    groups = rows.split([end - start for start, end in pairwise([0, *ends.tolist()])])
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices.unbind(), strict=True)])


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(x, (x.size(-1),), gain, 1e-5)


def mix_tokens(x: Tensor, gain: Tensor, mu: Tensor, mix: Tensor) -> Tensor:
    normed = rms_norm(x, gain)
    return torch.lerp(normed, functional.pad(normed, (0, 0, 1, -1)), mu) @ mix


def sort_by_expert(chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sorted row's slot in `chosen`, each slot's row, and where each expert's rows end."""
    # Narrow keys sort faster, and bincount would wait for the device.
    experts, slot_of_row = (
        chosen.flatten().to(torch.int16 if count < 2**15 else torch.int32).sort(stable=True)
    )
    all_rows = torch.arange(experts.size(0), device=chosen.device)
    row_of_slot = torch.empty_like(slot_of_row).scatter_(0, slot_of_row, all_rows)
    all_experts = torch.arange(count, dtype=experts.dtype, device=chosen.device)
    return slot_of_row, row_of_slot, torch.searchsorted(experts, all_experts, right=True, out_int32=True)


def moe(x: Tensor, gain: Tensor, router: Tensor, up: Tensor, down: Tensor) -> Tensor:
    tokens = rms_norm(x, gain).view(-1, x.size(-1))
    scores, chosen = (tokens @ router).topk(2, sorted=False)
    slot_of_row, row_of_slot, ends = sort_by_expert(chosen, up.size(0))
    hidden = gmm(TakeRows.apply(tokens, slot_of_row // 2, row_of_slot), up, ends)
    outputs = TakeRows.apply(gmm(hidden.relu().square(), down, ends), row_of_slot, slot_of_row)
    return (outputs.view(-1, 2, x.size(-1)) * scores.softmax(-1).unsqueeze(2)).sum(1).view_as(x)


def loss_of(weights: list[Tensor], batch: Tensor, dtype: torch.dtype) -> Tensor:
    def cast(start: int, count: int) -> list[Tensor]:
        """Just before use, so that backward need not hold a narrow gradient for long."""
        return [weight.to(dtype) for weight in weights[start : start + count]]

    x = functional.embedding(batch[0], weights[0].to(dtype))
    for start in range(1, len(weights) - 2, 7):
        x = x + mix_tokens(x, *cast(start, 3))
        x = x + moe(x, *cast(start + 3, 4))
    gain, head = cast(len(weights) - 2, 2)
    logits = (rms_norm(x, gain) @ head).float()
    return functional.cross_entropy(logits.view(-1, VOCABULARY), batch[1].flatten())


class Trainer:
    """A model and its optimizer, which cycle through the batches. `like` gives dtype and device."""

    def __init__(
        self, size: Size, batches: list[Tensor], like: Tensor, *, captured: bool, compiled: bool
    ) -> None:
        if captured and not has_grouped_kernel(like):
            raise ValueError("a graph needs the grouped kernel, which only bf16 has")
        gc.collect()
        others = torch.cuda.memory_allocated() if like.is_cuda else 0
        self._batches, self._dtype, self._steps_done = batches, like.dtype, 0
        self._weights = draw_weights(size, like.device)
        self._rate = torch.tensor(RATE / WARM_UP_STEPS, device=like.device)
        self._optimizer = torch.optim.AdamW(
            self._weights, lr=self._rate, weight_decay=0.1, fused=True, capturable=like.is_cuda
        )
        self._loss_of: Callable[..., Tensor] = loss_of
        if compiled:
            torch.compiler.reset()
            # With this analysis on, Inductor fails to compile this model.
            options = {"triton.coalesce_tiling_analysis": False}
            self._loss_of = torch.compile(loss_of, fullgraph=True, dynamic=False, options=options)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._extra_fields: dict[str, Any] = {}

        # A graph cannot be captured on the default stream, and the warm-up must be on the same one.
        stream = torch.cuda.Stream() if captured else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._warm_up(compiled)
        if like.is_cuda:
            # What the compiler held while it tuned its kernels is no part of a step.
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            if stream is not None:
                self._capture(stream)
            self.step()
            self._note_memory(peak=torch.cuda.max_memory_allocated() - others)

    def step(self) -> None:
        batch = self._batches[self._steps_done % len(self._batches)]
        self._steps_done += 1
        self._rate.fill_(RATE * min(self._steps_done / WARM_UP_STEPS, 1))
        if self._graph is None:
            self._train_on(batch)
        else:
            self._graph_batch.copy_(batch)
            self._graph.replay()

    def extra_fields(self) -> dict[str, Any]:
        return {**self._extra_fields, "last_loss": self._loss.item()}

    def _train_on(self, batch: Tensor) -> None:
        loss = self._loss_of(self._weights, batch, self._dtype)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._loss = loss.detach()

    def _warm_up(self, compiled: bool) -> None:
        start = time.perf_counter()
        for _ in range(UNTIMED_STEPS):
            self.step()
        if compiled:
            self._extra_fields["compile_seconds"] = time.perf_counter() - start

    def _capture(self, stream: torch.cuda.Stream) -> None:
        self._graph_batch = self._batches[0].clone()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._train_on(self._graph_batch)
        self._graph = graph

    def _note_memory(self, peak: int) -> None:
        weights = sum(weight.nbytes for weight in self._weights)
        averages = sum(tensor.nbytes for state in self._optimizer.state.values() for tensor in state.values())
        self._extra_fields["memory_mib"] = {
            "peak": peak / MIB,
            "state": (weights + averages) / MIB,
            "gradients": weights / MIB,
        }
