#!/usr/bin/env python3
"""Times PyTorch on the benchmark's cases, in turns with backreel.

All other arguments go to the benchmark, and + starts another set of them:
  compare_with_peers.py --json out.json gmm --variant even + gmm --random 8 + topk
"""

import argparse
import json
import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROW = "{:<12}{:<35} {:<25}{:<13}{:>11}{:>11}{:>9}{:>8}{:>11}{:>8}  {}"
HEADING = ("op", "case", "shape", "pass", "time us", "PyTorch us", "speed-up", "floor", "floor us", "share")


def print_row(*cells: str) -> None:
    print(ROW.format(*cells).rstrip(), flush=True)


def describe_memory(memory: Json) -> str:
    return "peak {peak:.1f} MiB: {state:.1f} weights and optimizer, {gradients:.1f} gradients".format(
        **memory
    )


def print_ways(pytorch: Json) -> None:
    """PyTorch's ways to do a case, where they have more to tell than the case's rows."""
    for way in pytorch.get("ways", []):
        remarks = [way["error"]] if "error" in way else []
        if "memory_mib" in way:
            is_least = way["memory_mib"]["peak"] == pytorch["least_peak_mib"]
            remarks.append(("least " if is_least else "") + describe_memory(way["memory_mib"]))
        if "compile_seconds" in way:
            remarks.append(f"compiled in {way['compile_seconds']:.0f} s")
        if "last_loss" in way:
            remarks.append(f"last loss {way['last_loss']:.3f}")
        if remarks:
            time = f"{way['time_us']:.1f}" if "time_us" in way else "FAILED"
            print_row("", f"PyTorch, {way['call']}", "", "", "", time, "", "", "", "", "; ".join(remarks))


def print_result(result: Json) -> None:
    pytorch = result["pytorch"]
    timed = "time_us" in pytorch
    remark = pytorch.get("error", "")
    if "floor" in pytorch:
        floor_us = pytorch["floor_us"]
        remark = f"{result['time_us'] / floor_us:.3f}x of torch.{pytorch['floor']}, {floor_us:.1f} us"
    if "memory_mib" in result:
        remark = f"{describe_memory(result['memory_mib'])} {remark}"
    if result["rate_unit"] == "us/op" and timed:
        remark = f"{result['rate']:.2f} us/op, PyTorch {result['rate'] * result['speedup']:.2f}"
    print_row(
        result["op"],
        " ".join([result["case"], result["variant"], result["dtype"], *result["switches"]]),
        "x".join(map(str, result["shape"].values())),
        result["pass"],
        f"{result['time_us']:.1f}",
        f"{pytorch['time_us']:.1f}" if timed else "FAILED",
        f"{result['speedup']:.3f}x" if timed else "",
        result["floor"],
        f"{result['floor_us']:.1f}",
        f"{result['share']:.1%}",
        f"{result['note']} {remark}".strip(),
    )


class Comparison:
    """The results so far. The file, if there is one, is whole after every case."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._document: Json = {"results": [], "failures": []}
        self._save()

    def begin_run(self, run: Json) -> None:
        if any(self._document.get(key) != run[key] for key in ("device", "hardware")):
            print(f"{run['device']}: {run['hardware']}, PyTorch {run['pytorch_version']}\n")
            print_row(*HEADING, "note")
        self._document.update(run)

    def add(self, result: Json, pytorch: Json) -> None:
        result = {**result, "pytorch": pytorch}
        if "time_us" in pytorch:
            result["speedup"] = pytorch["time_us"] / result["time_us"]
        print_result(result)
        self._document["results"].append(result)
        self._save()

    def add_failure(self, failure: Json) -> None:
        self._document["failures"].append(failure)
        self._save()

    def _save(self) -> None:
        if self._path is not None:
            self._path.write_text(json.dumps(self._document) + "\n")


def take_turns(command: list[str], comparison: Comparison) -> bool:
    """Runs the benchmark as its peer, and returns whether it succeeded."""
    import pytorch_peer  # It takes seconds, which help and bad flags need not wait for.

    pipe = subprocess.PIPE
    with subprocess.Popen([*command, "--peer"], stdin=pipe, stdout=pipe, text=True) as program:
        assert program.stdout is not None
        for line in program.stdout:
            message = json.loads(line)
            body = message["body"]
            match message["event"]:
                case "run":
                    peer = pytorch_peer.Peer(body["device"], body["seed"])
                    comparison.begin_run({**body, "pytorch_version": pytorch_peer.VERSION})
                case "case":
                    peer.set_up(body)
                    print(0, file=program.stdin, flush=True)
                case "turn":
                    print(peer.take_turn(), file=program.stdin, flush=True)
                case "results":
                    for result in body:
                        comparison.add(result, peer.result(result["pass"]))
                    print_ways(peer.result(body[0]["pass"]))
                    peer.release()
                case "failure":
                    comparison.add_failure(body)
                    peer.release()
    return program.returncode == 0


def parse_arguments() -> tuple[Path | None, list[list[str]]]:
    """The JSON file, and a command for each set of the benchmark's arguments."""
    build = Path(__file__).resolve().parent.parent / "build" / os.environ.get("BACKREEL_PRESET", "default")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--program", type=Path, default=build / "bench" / "backreel_bench", help="default: %(default)s"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    own, others = parser.parse_known_args()
    if not own.program.is_file():
        parser.error(f"there is no {own.program}; ./dev bench --list builds it")
    if "--list" in others:
        parser.error("--list times nothing; give it to ./dev bench")
    sets = [list(words) for is_plus, words in groupby(others, lambda word: word == "+") if not is_plus]
    return own.json, [[str(own.program.resolve()), *words] for words in sets or [[]]]


def main() -> int:
    json_path, commands = parse_arguments()
    # A mistake in the last set should not show only after the others have run.
    dry_runs = [subprocess.Popen([*command, "--list"], stdout=subprocess.DEVNULL) for command in commands]
    statuses = [dry_run.wait() for dry_run in dry_runs]
    if any(statuses):
        return 1
    comparison = Comparison(json_path)
    succeeded = [take_turns(command, comparison) for command in commands]
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ImportError) as error:
        sys.exit(f"compare_with_peers: {error}")
