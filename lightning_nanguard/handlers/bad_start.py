"""Judges the weights that a fit began with, for as long as no step has passed with them."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_nanguard.core.decisions import Decision
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.trouble import Trouble
from lightning_nanguard.diagnosis.diagnoser import Diagnoser
from lightning_nanguard.recovery.actions import Recovery
from lightning_nanguard.runtime.micro_batches import MicroBatch


class BadStart:
    """Blame stands once a replay has laid it, since the weights do not change. All ranks call each method together."""

    def __init__(self, policy: Policy, diagnoser: Diagnoser, recovery: Recovery) -> None:
        self._policy, self._diagnoser, self._recovery = policy, diagnoser, recovery
        self._oversized: tuple[str, ...] = ()
        self._random_weights_passed = False

    @property
    def _is_open(self) -> bool:
        return self._policy.protects_checkpoints and not self._recovery.has_applied

    @property
    def blame(self) -> str:
        """What the replays so far have shown against them. A rank may ask this alone."""
        if self._is_open and self._oversized:
            return "the weights are wrecked"
        if self._is_open and self._random_weights_passed:
            return "no step has passed with these weights, and in a replay one was finite with random ones"
        return ""

    def try_random_weights(self, micro_batches: Sequence[MicroBatch] = ()) -> bool | None:
        """Whether they cure one of the latest steps. `None` if there is no replay, or too few have failed to ask."""
        if not (self._is_open and self._recovery.has_only_failed):
            return None
        is_cured = self._random_weights_passed or self._diagnoser.random_weights_cure(micro_batches)
        self._random_weights_passed = bool(is_cured)
        return is_cured

    def with_oversized(self, trouble: Trouble, micro_batches: Sequence[MicroBatch]) -> Trouble:
        """Add the weights whose size makes the steps fail."""
        if not self._is_open or trouble.state:
            return trouble
        if trouble.is_fault and not self._oversized:
            self._oversized = self._diagnoser.oversized_weights(micro_batches, self._recovery.is_resumed)
        return replace(trouble, oversized=self._oversized)

    def weigh(self, decision: Decision, trouble: Trouble, micro_batches: Sequence[MicroBatch]) -> Decision:
        """Reconsider a halt that would save them."""
        would_save = decision.action == "halt" and trouble.state is None and not decision.wrecked
        if not (would_save and self._recovery.has_only_failed):
            return decision
        return self._policy.weigh_start(decision, trouble, self.try_random_weights(micro_batches))
