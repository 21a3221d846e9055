"""The table that compare_with_peers.py prints."""

from peer import Json, is_comparable

ROW = "{:<12}{:<35} {:<24} {:<13}{:>11}  {:<9}{:>11}{:>9}{:>8}{:>11}{:>8}  {}"
HEADING = ("op", "case", "shape", "pass", "time us", "best peer", "peer us", "speed-up")
FLOOR_HEADING = ("floor", "floor us", "share")
# A peer's way has its name across the columns from the case to the best peer.
WAY_ROW = "{:<14}{:<94}{:>11}{:>9}{:<29}{}"


def print_row(*cells: str) -> None:
    print(ROW.format(*cells).rstrip(), flush=True)


def print_way(name: str, time: str, speedup: str = "", remark: str = "") -> None:
    print(WAY_ROW.format("", name, time, speedup, "", remark).rstrip(), flush=True)


def print_heading(run: Json) -> None:
    print(f"{run['device']}: {run['hardware']}")
    for name, version in run["peer_versions"].items():
        print(f"{name} {version}")
    for name, reason in run["absent_peers"].items():
        print(f"{name} is not timed: {reason}")
    print()
    print_row(*HEADING, *FLOOR_HEADING, "note")


def describe_memory(memory: Json) -> str:
    parts = ": {state:.1f} weights and optimizer, {gradients:.1f} gradients" if memory.get("state") else ""
    before = ", {before:.0f} before the model" if "before" in memory else ""
    return ("peak {peak:.1f} MiB" + parts + before).format(**memory)


def remarks_on(result: Json) -> list[str]:
    remarks = [result["note"]] if result["note"] else []
    if "memory_mib" in result:
        remarks.append(describe_memory(result["memory_mib"]))
    if result["rate_unit"] == "us/op" and "speedup" in result:
        ours, theirs = result["rate"], result["rate"] * result["speedup"]
        remarks.append(f"{ours:.2f} us/op, {result['best_peer']} {theirs:.2f}")
    for name, peer in result["peers"].items():
        if "error" in peer:
            remarks.append(f"{name} FAILED: {peer['error']}")
        if "floor" in peer:
            floor_us = peer["floor_us"]
            remarks.append(
                f"{result['time_us'] / floor_us:.3f}x of {name}'s {peer['floor']}, {floor_us:.1f} us"
            )
    return remarks


def print_result(result: Json) -> None:
    """A row for the best peer. Where the peers have several ways, each follows."""
    peers, best = result["peers"], result.get("best_peer")
    print_row(
        result["op"],
        " ".join([result["case"], result["variant"], result["dtype"], *result["switches"]]),
        "x".join(map(str, result["shape"].values())),
        result["pass"],
        f"{result['time_us']:.1f}",
        best or "none",
        f"{peers[best]['time_us']:.1f}" if best else "",
        f"{result['speedup']:.3f}x" if best else "",
        result["floor"],
        f"{result['floor_us']:.1f}",
        f"{result['share']:.1%}",
        "; ".join(remarks_on(result)),
    )
    ways = [
        (f"{name}, {way['call']}", way["time_us"])
        for name, peer in peers.items()
        for way in peer.get("ways", [])
        if is_comparable(way, result["pass"]) and "time_us" in way
    ]
    if len(ways) > 1:
        for name, time in ways:
            print_way(name, f"{time:.1f}", f"{time / result['time_us']:.3f}x")


def print_details(peers: dict[str, Json]) -> None:
    """The peers' ways to do a case, where they have more to tell than the case's rows."""
    for name, peer in peers.items():
        for way in peer.get("ways", []):
            remarks = [way["error"]] if "error" in way else []
            if "memory_mib" in way:
                is_smallest = way["memory_mib"]["peak"] == peer["least_peak_mib"]
                remarks.append(("least " if is_smallest else "") + describe_memory(way["memory_mib"]))
            if "compile_seconds" in way:
                remarks.append(f"compiled in {way['compile_seconds']:.0f} s")
            if "last_loss" in way:
                remarks.append(f"last loss {way['last_loss']:.3f}")
            if "wrong_sets" in way:
                remarks.append("{wrong_sets} of {judged_queries} queries have a wrong set".format(**way))
            if remarks:
                time = f"{way['time_us']:.1f}" if "time_us" in way else "FAILED"
                print_way(f"{name}, {way['call']}", time, remark="; ".join(remarks))
