"""The policy's answers."""

from dataclasses import dataclass

from lightning_nanguard.core.records import Action
from lightning_nanguard.core.restore_points import RestorePoint


@dataclass(frozen=True)
class Plan:
    """What to do with the update that is under way."""

    skip: bool = False
    undo: bool = False
    """Also put back what the step did to buffers, metrics and logged values."""
    lower_scale: bool = False
    """Although the update is skipped, let the loss scale back off as it would have."""
    set_scale: float | None = None
    """Put the loss scale back to this."""
    hold_schedulers: bool = False
    diagnose_first: bool = False
    """The update will go ahead and destroy the evidence."""
    rehearse: bool = False
    """Make the skipped update and take it back, to see whether the user's code cleans its gradients."""


PROCEED = Plan()


@dataclass(frozen=True)
class Decision:
    """What to do about some trouble."""

    action: Action
    reason: str = ""
    """Why the trouble counts as persistent, and what speaks for the action; empty if it is not persistent."""
    restore: RestorePoint | None = None
    wrecked: bool = False
    """Whether the present weights, though finite, are known to fail."""
    doubt: str = ""
    """Why a halt does not save the weights that the fit began with."""
    cuts_rate: bool = False
    """Whether a rollback lowers the learning rate."""
    is_aftermath: bool = False
    """Whether it only follows from what was reported last, such as non-finite state that has been left alone."""

    @property
    def is_drastic(self) -> bool:
        return self.action in ("rollback", "halt")
