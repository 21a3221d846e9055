#!/usr/bin/env python3
"""Times other libraries on the benchmark's cases, interleaved with backreel.

The peers are PyTorch and, on the CPU, also NumPy, Eigen and Faiss: those that are installed.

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

import comparison_table
from peer import Json, Peer, Run
from peer_loading import load_peers

# The benchmark does not get the settings that are made for the peers.
ORIGINAL_ENVIRONMENT = dict(os.environ)


class Comparison:
    """The results so far. The file, if there is one, is valid after every case."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._document: Json = {"results": [], "failures": []}
        self._save()

    def begin_run(self, run: Json) -> None:
        if any(self._document.get(key) != run[key] for key in ("device", "hardware")):
            comparison_table.print_heading(run)
        self._document.update(run)

    def add(self, result: Json, peers: dict[str, Json]) -> None:
        result = {**result, "peers": peers}
        if timed := [(peer["time_us"], name) for name, peer in peers.items() if "time_us" in peer]:
            best_time, result["best_peer"] = min(timed)
            result["speedup"] = best_time / result["time_us"]
        comparison_table.print_result(result)
        self._document["results"].append(result)
        self._save()

    def add_failure(self, failure: Json) -> None:
        self._document["failures"].append(failure)
        self._save()

    def _save(self) -> None:
        if self._path is not None:
            self._path.write_text(json.dumps(self._document) + "\n")


def run_with_peers(command: list[str], comparison: Comparison) -> bool:
    """Runs the benchmark as its peer, and returns whether it succeeded."""
    peers: dict[str, Peer] = {}

    def results_of_peers(pass_name: str) -> dict[str, Json]:
        return {name: peer.result(pass_name) for name, peer in peers.items() if peer.has_case()}

    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*command, "--peer"], stdin=pipe, stdout=pipe, text=True, env=ORIGINAL_ENVIRONMENT
    ) as program:
        assert program.stdout is not None
        for line in program.stdout:
            message = json.loads(line)
            event, body = message["event"], message["body"]
            match event:
                case "run":
                    keys = ("device", "seed", "threads", "cpu_turn_seconds", "gpu_turn_seconds")
                    settings = {key: body[key] for key in keys}
                    peers, absent = load_peers(
                        Run(**settings, program=Path(command[0]), process_id=program.pid)
                    )
                    versions = {name: peer.version for name, peer in peers.items()}
                    comparison.begin_run({**body, "peer_versions": versions, "absent_peers": absent})
                case "case":
                    for peer in peers.values():
                        peer.set_up(body)
                    print(0, file=program.stdin, flush=True)
                case "turn":
                    print(sum(peer.time_turn() for peer in peers.values()), file=program.stdin, flush=True)
                case "results":
                    for result in body:
                        comparison.add(result, results_of_peers(result["pass"]))
                    comparison_table.print_details(results_of_peers(body[0]["pass"]))
                case "failure":
                    comparison.add_failure(body)
            if event in ("results", "failure"):
                for peer in peers.values():
                    peer.release()
    return program.returncode == 0


def parse_arguments() -> tuple[Path | None, list[list[str]]]:
    """The JSON file, and a command for each set of the benchmark's arguments."""
    build = Path(__file__).resolve().parents[2] / "build" / os.environ.get("BACKREEL_PRESET", "default")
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
    succeeded = [run_with_peers(command, comparison) for command in commands]
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except OSError as error:
        sys.exit(f"compare_with_peers: {error}")
