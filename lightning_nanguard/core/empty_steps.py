"""Steps whose loss is a mean over nothing: it is NaN, and the gradients are 0."""

import math
from collections import deque

from lightning_nanguard.core.config import Config


class EmptySteps:
    """They harm no unguarded run, and sorted data has them all in a row. So they do not count like other faults.

    Up to `max_fault_rate` they are skipped. Past it, an unguarded run owes much of its progress to what momentum and
    the schedule do in them. So they are applied if labels come between them, and otherwise the schedule goes on alone.
    """

    def __init__(self, config: Config) -> None:
        self._window, self._rate = config.fault_window, config.max_fault_rate
        self._run_steps = self._epoch_steps = math.inf
        self._epoch_began_at = 0
        self.has_learned = False
        """Whether this fit has applied a step, or was resumed."""
        self.in_a_row = 0
        self.recent: deque[int] = deque(maxlen=self._window)
        """The latest such steps."""
        self.longest_gap = 0
        """The longest streak that labels have ended, since such steps became the rule. It is 0 until then."""
        self._may_have_harmed = False

    def expect(self, run_steps: float, epoch_steps: float) -> None:
        """Say how long the run and the present epoch are to be. Inf stands for unknown."""
        self._run_steps, self._epoch_steps = run_steps, epoch_steps

    def begin_next_epoch(self, step: int, run_steps: float, epoch_steps: float) -> None:
        """One of unknown length is taken to be as long as the last."""
        last_steps, self._epoch_began_at = step - self._epoch_began_at, step
        self.expect(run_steps, epoch_steps if epoch_steps < math.inf or not last_steps else last_steps)

    def add(self, step: int) -> None:
        self.in_a_row += 1
        self.recent.append(step)

    def end_streak(self, step: int) -> None:
        """A step has had labels."""
        if self.in_a_row:
            while self.recent and self.recent[0] < step - self._window:
                self.recent.popleft()
            if self.longest_gap or len(self.recent) / self._window > self._rate:
                self.longest_gap = max(self.longest_gap, self.in_a_row)
        self.in_a_row, self.has_learned = 0, True

    @property
    def are_applied(self) -> bool:
        """A streak far longer than any before may be one of wrecked weights, or of labels that have ended."""
        return self.longest_gap > 0 and self.in_a_row < self.longest_gap + self._window and not self._may_have_harmed

    def rolled_back(self) -> None:
        """An optimizer that divides by the gradient's norm cannot take them."""
        self._may_have_harmed = self.longest_gap > 0

    @property
    def hold_schedulers(self) -> bool:
        """Whether the next one, if it is skipped, does."""
        return (self.in_a_row + 1) / self._window <= self._rate or self._rate == 1

    def as_faults(self, step: int) -> int:
        """The streak counts once no labels can be hoped for.

        That is when it ends the run and has taken `max_fault_rate` of it, or fills two epochs with nothing learned.
        """
        ends_the_run = step >= self._run_steps and self.in_a_row > self._rate * self._run_steps
        never_began = not self.has_learned and self.in_a_row >= 2 * self._epoch_steps
        return self.in_a_row if ends_the_run or never_began else 0
