"""All that the rules know about a run. Checkpoints store the fields under these names."""

from dataclasses import dataclass, field

from lightning_nanguard.core.levels import Levels


@dataclass(slots=True)
class RunState:
    levels: Levels = field(default_factory=Levels)
    was_told: bool = False
    """Whether it has been reported that the run looks lost. It resets once it no longer does."""
    is_known_lost: bool = False
    """Whether a replay has then found the weights lost."""

    steps: int = 0
    recent_losses: list[tuple[int, float]] = field(default_factory=list)
    """Each of the last `fault_window` steps that lost samples to a skip or to replacement, and what share of them."""
    steps_with_bad_samples: list[int] = field(default_factory=list)

    streak: int = 0
    """Steps in a row with a fault or a non-finite loss. An overflow neither ends nor extends it."""
    streak_when_asked: int = 0
    empty_streak: int = 0
    """Steps in a row with no finite loss and no gradient."""
    has_trained: bool = False
    """Whether this fit has applied a step with a finite loss or a gradient."""
    outsized_in_a_row: int = 0
    data_is_to_blame: bool = False
    """Whether a replay has cleared the weights of a streak of outsized gradients."""
    state_is_nonfinite: bool = False
    """Under `action="warn"`, where it stays so."""

    first_scale: float | None = None
    settled_scale: float | None = None
    """The highest loss scale at which a step was applied, since a replay last showed that it had to come down."""
    replays_overflows: bool = False
    """Whether an overflow of this fit has turned out to be a fault."""

    has_rolled_back: bool = False
    attempts: int = 0
    """Rollbacks since the run last held for `rollback_reset_steps`."""
    since_rollback: int = 0
    lr_factor: float = 1.0
    level_to_regain: float | None = None
    since_restore: int = 0
    """Applied steps since the last rollback or halt."""
