"""PyTorch's and FlashLib's ways to do nearest and knn. None is exact, so their wrong answers are counted."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import normalize

from peer import Call, Case, Json, in_one_line
from pytorch_clouds import clouds_of

# Returns the indices within each group, and the distances or what stands for them.
Find = Callable[[], tuple[Tensor, Tensor | None]]

# The scores of a block of queries. On the CPU, which is faster depends on the features and the cache.
CPU_BLOCK_SCORES = (1 << 18, 1 << 20)
CPU_TOPK_BLOCK_SCORES = 1 << 24
GPU_BLOCK_SCORES = 1 << 30
JUDGED_QUERIES = 500
# FlashLib keeps each query's k best in registers.
FLASHLIB_MAX_K = 128


class Search:
    def __init__(self, case: Case, like: Tensor) -> None:
        self.x, self.y = clouds_of(case, like)
        self.switches = case["switches"]
        self.is_euclidean = {"inner-product", "cosine"}.isdisjoint(self.switches)
        # To leave a query's own row out, ask for one more.
        self.k = min(case["shape"].get("k", 1) + ("exclude-self" in self.switches), self.y.size(1))

    def scaled(self, rows: Tensor) -> Tensor:
        return normalize(rows, dim=-1) if "cosine" in self.switches else rows

    def way(self, name: str, find: Find) -> Call:
        return Call("forward", name, find, cache(lambda: self._judge(find()[0])))

    def _judge(self, indices: Tensor) -> Json:
        """The first queries of the first group, by f64 distances. Another choice among ties is right."""
        chosen = indices.reshape(*self.x.shape[:2], self.k)[0, :JUDGED_QUERIES].long()
        x, y = self.scaled(self.x[0, :JUDGED_QUERIES].double()), self.scaled(self.y[0].double())
        if self.is_euclidean:
            # Centred, so that the products lose no digits to an offset.
            centre = y[:JUDGED_QUERIES].nanmedian(0).values.nan_to_num(0, 0, 0)
            x, y = x - centre, y - centre
        norms = y.square().sum(1) if self.is_euclidean else y.new_zeros(len(y))
        wrong = 0
        for queries, theirs in zip(x.split(50), chosen.split(50), strict=True):
            scores = torch.addmm(norms, queries, y.t(), alpha=-2).nan_to_num_(torch.inf, torch.inf)
            best = scores.topk(self.k, largest=False).values
            # An index outside y would stop the GPU.
            inside = theirs.clamp(0, len(y) - 1)
            is_wrong = (scores.gather(1, inside).sort().values != best) | (inside != theirs)
            wrong += int(is_wrong.any(1).sum())
        return {"wrong_sets": wrong, "judged_queries": len(x)}


def nearest(case: Case, like: Tensor) -> list[Call]:
    search = Search(case, like)
    x, y = search.x, search.y
    with_distances = "distances" in case["switches"]

    def choose(scores: Tensor) -> tuple[Tensor, Tensor | None]:
        if not with_distances:
            return scores.argmin(-1), None
        smallest, indices = scores.min(-1)
        return indices, smallest + x.square().sum(2)

    def batched() -> tuple[Tensor, Tensor | None]:
        return choose(torch.baddbmm(y.square().sum(2).unsqueeze(1), x, y.transpose(1, 2), alpha=-2))

    flat_x, flat_y = x[0], y[0]

    def single() -> tuple[Tensor, Tensor | None]:
        return choose(torch.addmm(flat_y.square().sum(1), flat_x, flat_y.t(), alpha=-2))

    reduction = "min" if with_distances else "argmin"
    calls = [search.way(f"baddbmm, {reduction}", batched)]
    if len(x) == 1:
        calls.append(search.way(f"addmm, {reduction}", single))
    if not like.is_cuda:
        sizes = [max(1, count // case["shape"]["points"]) for count in CPU_BLOCK_SCORES]
        calls += [nearest_in_blocks(search, size, with_distances) for size in sizes]
    return calls


def nearest_in_blocks(search: Search, block_queries: int, with_distances: bool) -> Call:
    """On the CPU min is faster than argmin, and small blocks of scores stay in the cache."""
    x, y = search.x.squeeze(0), search.y.squeeze(0)
    gemm = torch.addmm if x.dim() == 2 else torch.baddbmm

    def find() -> tuple[Tensor, Tensor | None]:
        norms, columns = y.square().sum(-1).unsqueeze(-2), y.mT
        found = [gemm(norms, block, columns, alpha=-2).min(-1) for block in x.split(block_queries, -2)]
        indices = torch.cat([block.indices for block in found], -1)
        if not with_distances:
            return indices, None
        return indices, torch.cat([block.values for block in found], -1) + x.square().sum(-1)

    return search.way(f"{gemm.__name__}, min, in blocks of {block_queries} queries", find)


def by_topk(search: Search, block_queries: int, is_index: bool) -> Find:
    x, y = search.x.squeeze(0), search.y.squeeze(0)
    gemm = torch.addmm if x.dim() == 2 else torch.baddbmm

    def prepare() -> tuple[Tensor | None, Tensor]:
        return y.square().sum(-1).unsqueeze(-2) if search.is_euclidean else None, search.scaled(y).mT

    prepared = cache(prepare) if is_index else prepare

    def find() -> tuple[Tensor, Tensor | None]:
        norms, columns = prepared()
        found = [
            (block @ columns).topk(search.k)
            if norms is None
            else gemm(norms, block, columns, alpha=-2).topk(search.k, largest=False)
            for block in search.scaled(x).split(block_queries, -2)
        ]
        return torch.cat([b.indices for b in found], -2), torch.cat([b.values for b in found], -2)

    return find


def by_flashlib(search: Search, is_index: bool) -> Find:
    """It has only the Euclidean distance, which ranks rows of unit length as the cosine does."""
    from flashlib import flash_knn

    def prepare() -> Tensor:
        return search.scaled(search.y)

    prepared = cache(prepare) if is_index else prepare

    def find() -> tuple[Tensor, Tensor | None]:
        distances, indices = flash_knn(search.scaled(search.x), prepared(), search.k)
        return indices, distances

    return find


def with_gradients(search: Search, name: str, find: Find) -> Call:
    """Autograd sees only the distances to the neighbours that were found."""
    x, y = search.x.detach().requires_grad_(), search.y.detach().requires_grad_()
    ddistances = x.new_empty(*x.shape[:2], search.k).normal_()

    def both() -> object:
        rows = find()[0].reshape(len(x), -1, 1).long().expand(-1, -1, x.size(2))
        queries, neighbours = search.scaled(x).unsqueeze(2), search.scaled(y).gather(1, rows)
        neighbours = neighbours.view(*ddistances.shape, -1)
        distances = (queries - neighbours).square() if search.is_euclidean else -queries * neighbours
        return torch.autograd.grad(distances.sum(3), [x, y], ddistances)

    return Call("both", f"{name}, autograd", both)


def knn(case: Case, like: Tensor) -> list[Call]:
    search, is_index = Search(case, like), case["op"] == "knn_index"
    block_scores = GPU_BLOCK_SCORES if like.is_cuda else CPU_TOPK_BLOCK_SCORES
    ways = {"addmm, topk": by_topk(search, max(1, block_scores // case["shape"]["points"]), is_index)}
    failed = []
    if like.is_cuda and search.k <= FLASHLIB_MAX_K and "inner-product" not in search.switches:
        try:
            ways["FlashLib"] = by_flashlib(search, is_index)
        except Exception as error:
            failed.append(Call("forward", "FlashLib", lambda: None, error=in_one_line(error)))
    calls = [search.way(name, find) for name, find in ways.items()]
    if "backward" in search.switches:
        calls += [with_gradients(search, name, find) for name, find in ways.items()]
    return calls + failed
