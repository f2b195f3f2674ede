"""Where an iteration under the hook stands. Every entry point reads and moves this one state.

ACCUMULATING -> REDUCING -> REDUCED (-> MODIFIED) -> STEPPED -> ACCUMULATING
                         -> UPDATED (-> INVALID)  -> STEPPED      with step_in_backward
"""

import enum
from dataclasses import dataclass

import torch.distributed as dist


class TrainingState(enum.Enum):
    ACCUMULATING = "`.grad` holds this rank's own gradient, if any"
    REDUCING = "a synced backward is under way, or it has raised"
    REDUCED = "`.grad` is the mean, as backward measured it"
    MODIFIED = "`.grad` is the mean, and the loop has written to it or gathered it"
    UPDATED = "backward has stepped the state, so `.grad` is read-only until step()"
    INVALID = "after UPDATED the loop did what cannot be undone, so step() will raise"
    STEPPED = "step() has used the mean"


@dataclass(eq=False)
class Iteration:
    """What the reducer and all gradients of one optimizer share."""

    group: dist.ProcessGroup
    state: TrainingState = TrainingState.ACCUMULATING
    error: str = ""  # why it is INVALID

    def mark_modified(self) -> None:
        if self.state is TrainingState.REDUCED:
            self.state = TrainingState.MODIFIED
