"""Files of training state."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from backreel._core import Optimizer, Tensor, _checkpoints


@dataclass
class TrainingState:
    """With the random generator, all that a run needs to resume with bit-identical results."""

    parameters: dict[str, Tensor]
    optimizers: list[Optimizer] = field(default_factory=list)
    step: int = 0
    extras: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)


def save_checkpoint(path: str | os.PathLike[str], state: TrainingState) -> None:
    """Writes one safetensors file, which replaces the old one only when it is complete on disk."""
    _checkpoints.save(path, state.parameters, state.optimizers, state.step, state.extras, state.metadata)


def load_checkpoint(
    path: str | os.PathLike[str], state: TrainingState, *, changed_options: Sequence[str] = ()
) -> None:
    """Restores the state in place, or raises before changing anything."""
    state.step, (state.extras, state.metadata) = _checkpoints.load(
        path, state.parameters, state.optimizers, changed_options=changed_options
    )
