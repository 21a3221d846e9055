"""The loss of a language model's head with its gradients, without ever holding all the logits."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

# cuBLAS has its fast kernels only for aligned rows of logits.
CLASS_MULTIPLE = 128
# The tokens whose logits are held at once.
CHUNK = 4096


def padded(head: Tensor) -> Tensor:
    return torch.nn.functional.pad(head.detach(), (0, 0, 0, -head.size(0) % CLASS_MULTIPLE))


def losses_and_grad(
    logits: Tensor, targets: Tensor, count: int, classes: int, divisor: float
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the gradient of the mean over `count` tokens."""
    columns = torch.arange(logits.size(1), device=logits.device)
    log_chances = torch.where(columns < classes, logits.float() / divisor, -torch.inf).log_softmax(1)
    is_target = columns == targets.unsqueeze(1)
    grad = (log_chances.exp() - is_target.float()) / (count * divisor)
    return -torch.where(is_target, log_chances, 0).sum(1), grad.to(logits.dtype)


# The compiler takes seconds to load, which only those who use it should wait for.
@cache
def compiled_losses_and_grad() -> Callable[..., tuple[Tensor, Tensor]]:
    compiled: Callable[..., tuple[Tensor, Tensor]] = torch.compile(
        losses_and_grad, fullgraph=True, dynamic=False
    )
    return compiled


def chunked_loss(
    x: Tensor, head: Tensor, targets: Tensor, classes: int, divisor: float = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean loss of the logits over `divisor`, and the gradients of x and of the padded head."""
    x, head = x.detach(), head.detach()
    losses, dx, head_grad = [], torch.empty_like(x), torch.zeros_like(head)
    for rows, own_targets, own_dx in zip(*(part.split(CHUNK) for part in (x, targets, dx)), strict=True):
        own_losses, grad = compiled_losses_and_grad()(rows @ head.T, own_targets, x.size(0), classes, divisor)
        torch.mm(grad, head, out=own_dx)
        head_grad.addmm_(grad.T, rows)
        losses.append(own_losses)
    return torch.cat(losses).mean(), dx, head_grad
