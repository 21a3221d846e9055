"""The main ops for PyTorch: for autograd, torch.compile and CUDA graphs, on its stream and in its memory.

Where another library has the op, the function here has its signature. The operators are `torch.ops.backreel`.
"""

from backreel.torch._attention import attention, sparse_attention
from backreel.torch._experts import gmm, moe
from backreel.torch._head import linear_cross_entropy
from backreel.torch._rwkv import chunk_rwkv7, token_shift
from backreel.torch._searches import indexer_topk, knn, nearest, topk_selector

__all__ = [
    "attention",
    "chunk_rwkv7",
    "gmm",
    "indexer_topk",
    "knn",
    "linear_cross_entropy",
    "moe",
    "nearest",
    "sparse_attention",
    "token_shift",
    "topk_selector",
]
