"""What the guards of all loops have in common."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, Self

from lightning_nanguard.core import config
from lightning_nanguard.core.formats import callback_state
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.policy import Policy, replaces_samples
from lightning_nanguard.core.records import Incident, Stats
from lightning_nanguard.core.run_state import RunState
from lightning_nanguard.core.samples import BadSamples, SampleId


class Guard:
    """Holds the keywords, and all that is known about the run."""

    _policy_type = Policy

    def _configure(self, keywords: Mapping[str, Any], sample_id: SampleId | None, name: str) -> None:
        self._config, self._sample_id = config.validate(keywords, name), sample_id
        self._reset()

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], *args: Any, **overrides: Any) -> Self:
        """Build a guard from a YAML file whose keys are the constructor's keywords.

        Args:
            path: The file.
            args: The constructor's other arguments, such as the model and the optimizer.
            overrides: Its keywords, which win over the file.

        Raises:
            ValueError: For an unknown or duplicate key, a value out of range, or a file over 1 MB.
        """
        others = inspect.signature(cls).parameters.keys() - config.Config.model_fields.keys()
        config.validate({key: overrides[key] for key in overrides.keys() - others}, f"{cls.__name__}.from_yaml")
        return cls(*args, **config.read_yaml(path) | overrides)

    @property
    def stats(self) -> Stats:
        """The run's counts of ``steps``, ``faults``, ``overflows``, ``skipped_steps`` and so on."""
        return self._latest_history().stats

    @property
    def incidents(self) -> list[Incident]:
        """The run's first 10 and latest 90 incidents, oldest first."""
        return list(self._latest_history().incidents)

    def on_incident(self, trainer: Any, incident: Incident) -> None:
        """Override this to send an alert. It is called on every rank, for each new incident.

        Args:
            trainer: The trainer, or ``None`` in a plain loop.
            incident: Its ``str`` is the report.
        """

    def state_dict(self) -> dict[str, Any]:
        """The counts, incidents and any cut of the learning rate, as plain data."""
        return callback_state.to_dict(self._history) | {"policy": callback_state.policy_to_dict(self._run)}

    def _latest_history(self) -> RunHistory:
        return self._history

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._history = callback_state.from_dict(state_dict)
        self._run = callback_state.policy_from_dict(state_dict.get("policy", {}))
        self._history.bad_samples.give_new_chance()

    def _reset(self) -> None:
        self._history, self._run = RunHistory(), RunState()

    def _samples_to_avoid(self) -> BadSamples | None:
        return self._history.bad_samples if replaces_samples(self._config, self._run) else None
