"""PyTorch's ways to do the cases of `model`: transformers, and on a GPU also the compiled model."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from torch import Tensor

import pytorch_transformers
from peer import Call, Case, Json, in_one_line
from pytorch_decode import Decoder
from pytorch_finetune import Trainer
from pytorch_graph import captured
from pytorch_model import MIB, has_grouped_kernel
from pytorch_published import Model
from pytorch_transformers import FOLLOWING_TOKENS, RATE, Generation, kinds_of_experts, new_model

Step = Callable[[Tensor], Tensor]

BATCHES = 16


def compiled_decoding(new_decoder: Callable[[], Decoder]) -> Call:
    name, start = "compiled + graph", time.perf_counter()
    try:
        replay = captured(new_decoder().decode)
    except Exception as error:
        return Call("token", name, lambda: None, error=in_one_line(error))
    fields = {"compile_seconds": time.perf_counter() - start}
    return Call("token", name, lambda: replay()[0].item(), lambda: fields)


def generation(case: Case, like: Tensor) -> list[Call]:
    shape = case["shape"]
    source = new_model(case, like.dtype, like.device).eval()
    tokens = torch.randint(shape["classes"], (1, shape["length"] + FOLLOWING_TOKENS), device=like.device)
    state = Generation(source, tokens)
    calls = pytorch_transformers.generation_calls(case, state, source)
    if not like.is_cuda or case["variant"] != "decode":
        return calls

    def new_decoder() -> Decoder:
        return Decoder(Model(source, tokens.size(1)), tokens[0], state.prompt_cache())

    return [*calls, compiled_decoding(new_decoder)]


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes(device: torch.device) -> int:
    """On the CPU, the process's resident size, as in bench/harness/resident.h."""
    if device.type == "cuda":
        return int(torch.cuda.max_memory_allocated())
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def warmed_up(
    new_step: Callable[[], Step], batches: Tensor, fields: Json, *, is_compiled: bool, as_graph: bool
) -> Step:
    """Makes the model and takes two steps, whose costs go into `fields`."""
    device = batches.device
    reset_peak(device)
    before = peak_bytes(device) / MIB
    step = new_step()
    start = time.perf_counter()
    step(batches[0]).item()
    if is_compiled:
        fields["compile_seconds"] = time.perf_counter() - start
        # What the compiler held while it tuned its kernels is no part of a step.
        reset_peak(device)
    if as_graph:
        graph_windows = batches[1].clone()
        replay = captured(partial(step, graph_windows))

        def step(windows: Tensor) -> Tensor:
            graph_windows.copy_(windows)
            return replay()

    fields["last_loss"] = step(batches[1]).item()
    peak = peak_bytes(device) / MIB
    fields["memory_mib"] = {"peak": peak - before} if batches.is_cuda else {"peak": peak, "before": before}
    return step


def way_to_step(
    name: str,
    new_step: Callable[[], Step],
    batches: Tensor,
    *,
    is_compiled: bool = False,
    as_graph: bool = False,
) -> Call:
    fields: Json = {}
    windows = cycle(batches)
    prepare = partial(warmed_up, new_step, batches, fields, is_compiled=is_compiled, as_graph=as_graph)
    steps = [] if batches.is_cuda else [prepare()]

    @contextmanager
    def with_model() -> Iterator[None]:
        steps.append(prepare())
        try:
            yield
        finally:
            steps.clear()

    call = Call("step", name, lambda: steps[0](next(windows)).item(), lambda: fields)
    # Two models and their activations may not fit a GPU together.
    return replace(call, settings=with_model, is_alone=True) if batches.is_cuda else call


def finetune(case: Case, like: Tensor) -> list[Call]:
    shape = case["shape"]
    batches = torch.randint(
        shape["classes"], (BATCHES, shape["batch"], shape["length"] + 1), device=like.device
    )

    def compiled_way(name: str, *, has_masters: bool, as_graph: bool) -> Call:
        def new_step() -> Step:
            model = Model(new_model(case, like.dtype, like.device), shape["length"])
            return Trainer(model, RATE, has_masters=has_masters).step

        return way_to_step(name, new_step, batches, is_compiled=True, as_graph=as_graph)

    plain = way_to_step("transformers", partial(pytorch_transformers.new_step, case, like), batches)
    if not has_grouped_kernel(like) or (shape["experts"] > 1 and "grouped_mm" not in kinds_of_experts(shape)):
        return [plain]
    return [
        compiled_way("f32 masters, compiled", has_masters=True, as_graph=False),
        compiled_way("f32 masters, compiled + graph", has_masters=True, as_graph=True),
        compiled_way("all bf16, compiled + graph", has_masters=False, as_graph=True),
        plain,
    ]


def calls_for(case: Case, like: Tensor) -> list[Call]:
    # A function may be compiled for only a few shapes.
    torch.compiler.reset()
    return finetune(case, like) if case["variant"] == "finetune" else generation(case, like)
