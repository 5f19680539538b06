"""The rollbacks that count towards `max_rollbacks`, and the cut of the learning rate that they led to."""

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.levels import Levels
from lightning_nanguard.core.trouble import Reading


class Rollbacks:
    """The count and the cut are reset `rollback_reset_steps` applied steps after the last rollback."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.count = 0
        self.lr_factor = 1.0
        self.updates_since = 0
        """Since the last rollback or, without one, the start of the run. A resume does not reset it."""
        self.data_level: float | None = None
        """The first loss of the restored weights, if it was high already and all have been since."""

    @property
    def are_used_up(self) -> bool:
        return self.count >= self._config.max_rollbacks

    @property
    def data_is_high(self) -> bool:
        """Whether weights that were well do badly too, so that the data must have changed."""
        return self.count > 0 and self.data_level is not None

    def add(self, cuts_rate: bool) -> None:
        if cuts_rate:
            self.lr_factor *= self._config.rollback_lr_factor
        self.count += 1
        self.updates_since = 0

    def note_level(self, reading: Reading, levels: Levels) -> None:
        """`levels` do not hold this step yet."""
        if not self.updates_since:
            self.data_level = reading.loss if levels.is_raised(reading) else None
        elif levels.is_settled and not levels.is_raised(reading):
            self.data_level = None

    def count_update(self) -> None:
        self.updates_since += 1
        if self.updates_since >= self._config.rollback_reset_steps:
            self.count, self.lr_factor = 0, 1.0
