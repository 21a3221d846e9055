"""PyTorch's ways to do the cases of moe, and SonicMoE's."""

from collections.abc import Callable, Iterator
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional

from peer import Call, Case, in_one_line
from pytorch_graph import as_graph
from pytorch_layers import Layer
from pytorch_model import TakeRows, has_grouped_kernel, sort_by_expert


def draw_logits(case: Case, like: Tensor) -> tuple[Tensor, Tensor]:
    """As in bench/ops/moe.cpp, and which experts they choose. Decoding's time follows the number of those,
    so they are drawn until it is the benchmark's."""
    tokens, _, _, experts, choices = case["shape"].values()
    while True:
        logits = -torch.empty(tokens, experts, device=like.device).exponential_().log()
        if case["variant"] == "skewed":
            logits -= torch.arange(1, experts + 1, device=like.device).log()
        logits = (logits - logits.mean()).to(like.dtype)
        is_used = logits.topk(choices).indices.flatten().bincount(minlength=experts) > 0
        if is_used.sum().item() == sum(load > 0 for load in case["group_sizes"]):
            return logits, is_used


class Moe:
    """A case's data. The matrices are [experts, out, in], whichever way they are stored."""

    def __init__(self, case: Case, like: Tensor) -> None:
        tokens, width, hidden, self.experts, self.choices = case["shape"].values()
        self.switches = case["switches"]

        def matrices(outputs: int, inputs: int) -> Tensor:
            if "transposed" in self.switches:
                return like.new_empty(self.experts, inputs, outputs).normal_(std=inputs**-0.5).mT
            return like.new_empty(self.experts, outputs, inputs).normal_(std=inputs**-0.5)

        self.gate_up = matrices(hidden if "squared-relu" in self.switches else 2 * hidden, width)
        self.down = matrices(width, hidden)
        logits, is_used = draw_logits(case, like)
        self.x = torch.cat([logits, like.new_empty(tokens, width - self.experts).normal_()], 1)
        self.router = functional.one_hot((~is_used).argsort(stable=True), width).to(like.dtype)
        inputs = [self.x, self.router, self.gate_up, self.down]
        self.layer = Layer(case, inputs, torch.randn_like(self.x))

        # The CPU's caches are not flushed, so there each call gets other experts.
        used = int(is_used.sum())
        self._shifts: Iterator[int] = cycle([0] if like.is_cuda else range(0, self.experts - used + 1, used))

    def route(self) -> tuple[Tensor, Tensor]:
        """The expert of each slot, and the weights as [tokens, choices]."""
        scores, chosen = functional.linear(self.x, self.router).topk(self.choices, sorted=False)
        shift = next(self._shifts)
        return (chosen + shift if shift else chosen).flatten(), scores.softmax(-1)

    def activate(self, gate_up: Tensor) -> Tensor:
        if "squared-relu" in self.switches:
            return gate_up.relu().square()
        gate, up = gate_up.chunk(2, -1)
        return (functional.gelu(gate) if "geglu" in self.switches else functional.silu(gate)) * up

    def grouped(self) -> Tensor:
        """It gathers in both directions, and in bf16 never waits for the GPU."""
        chosen, weights = self.route()
        slot_of_row, row_of_slot, ends = sort_by_expert(chosen, self.experts)
        rows = TakeRows.apply(self.x, slot_of_row // self.choices, row_of_slot)
        hidden = self.activate(torch._grouped_mm(rows, self.gate_up.mT, ends))
        outputs = TakeRows.apply(torch._grouped_mm(hidden, self.down.mT, ends), row_of_slot, slot_of_row)
        return (outputs.view(*weights.shape, -1) * weights.unsqueeze(2)).sum(1)

    def loop(self) -> Tensor:
        """An expert at a time, so that its rows stay in the cache."""
        chosen, weights = self.route()
        slot_of_row = chosen.argsort(stable=True)
        tokens, loads = slot_of_row // self.choices, chosen.bincount(minlength=self.experts).tolist()
        rows = self.x.index_select(0, tokens).split(loads)
        scales = weights.view(-1, 1).index_select(0, slot_of_row).split(loads)
        # In backward, indexing would make a gradient of all the experts for each one.
        gate_up, down = (m.unbind() if m.requires_grad else m for m in (self.gate_up, self.down))
        y = torch.zeros_like(self.x)
        for expert, own in enumerate(tokens.split(loads)):
            if loads[expert] > 0:
                hidden = self.activate(functional.linear(rows[expert], gate_up[expert])) * scales[expert]
                y.index_add_(0, own, functional.linear(hidden, down[expert]))
        return y

    def sonic(self) -> Callable[[], Tensor]:
        """SonicMoE's own layout has gate and up in alternate rows, which to random weights is the same."""
        from sonicmoe import moe_TC_softmax_topk_layer

        def forward() -> Tensor:
            return moe_TC_softmax_topk_layer(
                self.x,
                self.router,
                w1=self.gate_up.permute(1, 2, 0),
                b1=None,
                w2=self.down.permute(1, 2, 0),
                b2=None,
                K=self.choices,
                stream_id=torch.cuda.current_stream().cuda_stream,
                activation_type="geglu" if "geglu" in self.switches else "swiglu",
                is_inference_mode_enabled="forward" in self.switches,
            )[0]

        return forward


def calls_for(case: Case, like: Tensor) -> list[Call]:
    moe = Moe(case, like)
    grouped = moe.layer.way("_grouped_mm", moe.grouped)
    calls = [grouped, as_graph(grouped) if has_grouped_kernel(like) else moe.layer.way("loop", moe.loop)]
    if not like.is_cuda or like.dtype == torch.float32 or {"squared-relu", "transposed"} & set(moe.switches):
        return calls
    try:
        sonic = moe.layer.way("SonicMoE", moe.sonic())
    except Exception as error:
        return [*calls, Call(grouped.pass_name, "SonicMoE", lambda: None, error=in_one_line(error))]
    return [*calls, sonic, as_graph(sonic)]
