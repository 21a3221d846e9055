#!/usr/bin/env python3
"""Compares backreel with flash-linear-attention (fla) on a GPU. The block must match RWKV7Attention, and
rwkv7 must be no further than chunk_rwkv7 from a loop in f64. An error is the norm of a difference over that
of the expected tensor."""

import argparse
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ["FLA_USE_COMPILE"] = "0"
warnings.simplefilter("ignore")

import torch  # noqa: E402
from fla.layers.rwkv7 import RWKV7Attention  # noqa: E402
from fla.ops.rwkv7 import chunk_rwkv7  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402
from triton.runtime import Autotuner, OutOfResources  # noqa: E402

Tensors = dict[str, torch.Tensor]
Errors = dict[str, float]

DEVICE = "cuda"
OP_SHAPE = (2, 1000, 4, 64)
DRAWS = ["usual", "slow decays", "same key"]
FLA_SETTINGS = {"fla 64": {"chunk_size": 64, "safe_gate": True, "lower_bound": -0.61}, "fla default": {}}
WIDTH, LAYERS = 256, 4
BOUNDARIES = [0, 1, 64, 129, 300]
MIXES = ["x_r", "x_w", "x_k", "x_v", "x_a", "x_g"]
# fla's products of f32 are in TF32.
TOLERANCES = {torch.float32: 1e-2, torch.bfloat16: 5e-2}


def run_without_tuning(self: Autotuner, *args: object, **kwargs: object) -> object:
    """Takes the first configuration that fits, since compiling them all would take many minutes."""
    self.nargs = dict(zip(self.arg_names, args, strict=False))
    for config in sorted(self.prune_configs(kwargs), key=lambda config: config.num_warps != 4):
        try:
            return self.fn.run(*args, **kwargs, **config.all_kwargs())
        except OutOfResources:
            continue
    raise RuntimeError(f"no configuration of {self.base_fn.__name__} fits this GPU")


Autotuner.run = run_without_tuning


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = (tensor.detach().double().cpu().flatten() for tensor in (actual, expected))
    ratio = ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).item()
    return math.inf if math.isnan(ratio) else ratio


def ask_backreel(program: str, questions: Tensors) -> Tensors:
    with tempfile.TemporaryDirectory() as work:
        paths = [Path(work, name) for name in ("questions", "answers")]
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in questions.items()}, paths[0])
        subprocess.run([program, *paths], check=True)
        return load_file(paths[1])


def with_gradients(outputs: Tensors, leaves: Tensors, questions: Tensors) -> Tensors:
    incoming = [questions["d" + name].to(output) for name, output in outputs.items()]
    gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), incoming)
    return outputs | {"d" + name: gradient for name, gradient in zip(leaves, gradients, strict=True)}


def draw_op(draw: str, dtype: torch.dtype) -> Tensors:
    torch.manual_seed(0)
    normal = partial(torch.randn, OP_SHAPE)
    w, kappa, rate = -0.6065 * normal().sigmoid(), normal(), normal().sigmoid()
    if draw == "slow decays":
        w = w / 100
    if draw == "same key":  # The worst case for a chunk's inverse.
        w, kappa, rate = torch.zeros_like(w), kappa[:, :1].expand(OP_SHAPE), torch.ones_like(rate)
    kappa = torch.nn.functional.normalize(kappa, dim=-1)
    data = {name: normal() / 2 for name in "rkv"} | {"w": w, "a": -kappa, "b": kappa * rate, "dy": normal()}
    batch, _, heads, width = OP_SHAPE
    states = {name: torch.randn(batch, heads, width, width) for name in ("state", "dfinal")}
    return {name: tensor.to(dtype) for name, tensor in data.items()} | states


def loop(*inputs: torch.Tensor, initial_state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    state, y = initial_state, []
    for r, w, k, v, a, b in zip(*(x.unsqueeze(-1).unbind(1) for x in inputs), strict=True):
        state = w.exp() * state + b * (a.mT @ state) + k * v.mT
        y.append((r * state).sum(-2))
    return torch.stack(y, 1), state


def run_op(op: Callable, questions: Tensors, dtype: torch.dtype | None = None) -> Tensors:
    leaves = {
        name: questions[name].to(DEVICE, dtype, copy=True).requires_grad_() for name in [*"rwkvab", "state"]
    }
    y, final = op(*(leaves[name] for name in "rwkvab"), initial_state=leaves["state"])
    return with_gradients({"y": y, "final": final}, leaves, questions)


def op_errors(program: str, dtype: torch.dtype, who: str) -> dict[str, Errors]:
    """By draw, of backreel or of one of FLA_SETTINGS."""
    errors = {}
    for draw in DRAWS:
        questions = draw_op(draw, dtype)
        if who in FLA_SETTINGS:
            answers = run_op(partial(chunk_rwkv7, output_final_state=True, **FLA_SETTINGS[who]), questions)
        else:
            answers = ask_backreel(program, questions)
        exact = run_op(loop, questions, torch.float64)
        errors[draw] = {name: error(answers[name], expected) for name, expected in exact.items()}
    return errors


def stack_mixes(tensors: Tensors, prefix: str = "") -> Tensors:
    rest = dict(tensors)
    mu = torch.stack([rest.pop(prefix + name).flatten() for name in MIXES])
    return rest | {prefix + "mu": mu}


def layer_errors(program: str, dtype: torch.dtype, packed: bool, layer: int) -> Errors:
    torch.manual_seed(layer)
    block = RWKV7Attention(hidden_size=WIDTH, layer_idx=layer, num_hidden_layers=LAYERS)
    parameters = stack_mixes(dict(block.named_parameters()))
    initial = {f"initial.{name}": value.clone() for name, value in parameters.items()}
    with torch.no_grad():  # Some start as zeros, which would hide the gradients of the rest.
        for parameter in block.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    block.to(DEVICE, dtype)

    shape = (1, BOUNDARIES[-1], WIDTH) if packed else (2, 150, WIDTH)
    normal = partial(torch.randn, shape, dtype=dtype, device=DEVICE)
    inputs = {name: normal(requires_grad=True) for name in (["x", "v_first"] if layer > 0 else ["x"])}
    packing = {"cu_seqlens": torch.tensor(BOUNDARIES, device=DEVICE)} if packed else {}
    questions = inputs | packing | stack_mixes(dict(block.named_parameters()))
    questions |= {
        "dy": normal(),
        "dv": normal(),
        "layer": torch.tensor(layer),
        "layers": torch.tensor(LAYERS),
    }
    if dtype == torch.bfloat16:
        # A first token's head is (r . k) v. Where r . k is near 0, the norm's gradient turns on its rounding.
        questions["dy"][:, BOUNDARIES[:-1] if packed else [0]] = 0
    answers = ask_backreel(program, questions)

    y, _, _, v = block(inputs["x"], v_first=inputs.get("v_first"), **packing)
    outputs = {"y": y} if layer > 0 else {"y": y, "v": v}
    expected = stack_mixes(with_gradients(outputs, inputs | dict(block.named_parameters()), questions), "d")
    if answers.keys() != (expected | initial).keys():
        raise RuntimeError(f"only one side has {answers.keys() ^ (expected | initial).keys()}")
    for name, value in initial.items():
        is_random = name.endswith(("_proj.weight", "lora.2.weight"))
        expected[name] = value.norm() if is_random else value
        answers[name] = answers[name].float().norm() if is_random else answers[name]
    return {name: error(answers[name], value) for name, value in expected.items()}


def block_errors(program: str, dtype: torch.dtype, packed: bool) -> dict[int, Errors]:
    return {layer: layer_errors(program, dtype, packed, layer) for layer in (0, 2)}


def report_op(dtype: torch.dtype, errors: dict[str, dict[str, Errors]]) -> bool:
    holds = True
    for draw, ours in errors["backreel"].items():
        print(f"\n{f'{dtype}, {draw}':<28}" + "".join(f"{name:>10}" for name in ours))
        for who, own in errors.items():
            print(f"  {who:<26}" + "".join(f"{value:10.2e}" for value in own[draw].values()))
        for name, value in ours.items():
            if math.isinf(value) or any(value > errors[who][draw][name] for who in FLA_SETTINGS):
                print(f"FAILED: the error of {name} is larger than fla's")
                holds = False
    return holds


def report_block(dtype: torch.dtype, packed: bool, errors: dict[int, Errors]) -> bool:
    holds = True
    for layer, own in errors.items():
        worst = max(own, key=own.get)
        is_close = own[worst] <= TOLERANCES[dtype]
        case = f"layer {layer} in {dtype}" + (", packed" if packed else "")
        found = f"y is off by {own['y']:.1e}, and {worst}, the worst of {len(own)}, by {own[worst]:.1e}"
        print(f"{'ok' if is_close else 'FAILED'}: {case}: {found}")
        holds &= is_close
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="rwkv_answers")
    program = parser.parse_args().program
    # Each case compiles kernels of its own, so they run side by side.
    with ProcessPoolExecutor(
        min(os.cpu_count(), 10), multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)
    ) as pool:
        ops = {
            dtype: {who: pool.submit(op_errors, program, dtype, who) for who in ["backreel", *FLA_SETTINGS]}
            for dtype in (torch.bfloat16, torch.float16)
        }
        blocks = {
            (dtype, packed): pool.submit(block_errors, program, dtype, packed)
            for dtype in reversed(TOLERANCES)
            for packed in (False, True)
        }
        results = [
            report_op(dtype, {who: job.result() for who, job in jobs.items()}) for dtype, jobs in ops.items()
        ]
        print(flush=True)
        results += [report_block(*case, job.result()) for case, job in blocks.items()]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
