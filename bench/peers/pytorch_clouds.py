"""The data of the searches' variants, as bench/ops/nearest_clouds.cpp draws it."""

import math
from pathlib import Path

import torch
from torch import Tensor

from peer import Case


def drawn_rows(source: Tensor, count: int) -> Tensor:
    return source[torch.randint(len(source), (count,), device=source.device)]


def duplicated(points: Tensor) -> Tensor:
    return drawn_rows(points[: math.ceil(len(points) / 32)], len(points))


def moved_by_an_ulp(points: Tensor) -> Tensor:
    steps = torch.randint(-1, 2, points.shape, device=points.device).double()
    return (points.double() * (1 + 0.7 * torch.finfo(points.dtype).eps * steps)).to(points.dtype)


def with_some_rows(value: float, share: float, points: Tensor) -> Tensor:
    return points.masked_fill(torch.rand(len(points), 1, device=points.device) < share, value)


def make_variant(variant: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """From normally distributed points."""
    match variant:
        case "normal":
            return x, y
        case "offset":
            return x + 1000, y + 1000
        case "clusters" | "tight-clusters":
            centres, spread = x.new_empty(100, x.size(1)).normal_(), 0.05 if variant == "clusters" else 0.001
            return drawn_rows(centres, len(x)) + spread * x, drawn_rows(centres, len(y)) + spread * y
        case "zero-rows":
            return with_some_rows(0, 0.1, x), with_some_rows(0, 0.1, y)
        case "outlier":
            y[0] = 1e4
            return x, y
        case "duplicates":
            return x, duplicated(y)
        case "near-duplicates":
            return x, moved_by_an_ulp(duplicated(y))
        case "identical":
            return x, y[0].expand_as(y).contiguous()
        case "lattice":
            return torch.randint_like(x, 3) + 0.5, torch.randint_like(y, 4)
        case "one-ulp":
            return moved_by_an_ulp(y[0].expand_as(x)), moved_by_an_ulp(y[0].expand_as(y))
        case "tiny-scale":
            return 1e-30 * x, 1e-30 * y
        case "huge-scale":
            return 1e30 * x, 1e30 * y
        case "mixed-scales":
            scales = torch.logspace(-4, 4, x.size(1)).to(x)
            return scales * x, scales * y
        case "nan" | "inf":
            return with_some_rows(float(variant), 0.01, x), with_some_rows(float(variant), 0.01, y)
        case "far-queries":
            return 300 * x, y
    raise ValueError(f"the variant {variant} is unknown")


def load_table(path: Path, shape: list[int]) -> Tensor:
    """Of the matrices with this shape, the benchmark takes the first by name."""
    from safetensors.torch import load_file

    folder = path.parent if path.suffix == ".json" else path
    shards = map(load_file, list(folder.glob("*.safetensors")) or [path])
    tables = {name: table for shard in shards for name, table in shard.items() if list(table.shape) == shape}
    return tables[min(tables)]


def clouds_of(case: Case, like: Tensor) -> tuple[Tensor, Tensor]:
    """The queries and the points, as [groups, rows, features]."""
    shape = case["shape"]
    queries, points, features = shape["queries"], shape["points"], shape["features"]
    groups = shape.get("groups", 1)
    if queries % groups or points % groups:
        raise ValueError("baddbmm needs groups of one size")
    if case["variant"] == "table":
        x = y = load_table(Path(case["table"]), [points, features]).to(like)
    else:
        x, y = (like.new_empty(rows, features).normal_() for rows in (queries, points))
        x, y = make_variant(case["variant"], x, y)
    if "table" in case or "self" in case["switches"]:
        x = y
    return x.view(groups, -1, features), y.view(groups, -1, features)
