"""Replays on several ranks: each on its own if it can, and otherwise all of them in lockstep."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis.replay.mode import Interruption, NeedsCollective, Unrepeatable, Vote, reason
from lightning_nanguard.runtime.ranks import Ranks

T = TypeVar("T")


@dataclass(frozen=True)
class Answer(Generic[T]):
    """What one rank's replay gave."""

    value: T | None = None
    obstacle: str = ""
    needs_collective: bool = False


def ask_every_rank(
    ranks: Ranks,
    console: Console,
    task: Callable[[Vote | None], Answer[T]],
    has_part: bool = True,
    is_enough: Callable[[list[T | None]], bool] = any,
) -> list[Answer[T]]:
    """Run `task` and gather the answers. In lockstep it gets a vote to hold ahead of each collective.

    A rank without `has_part` runs it only if the others need it to, which they do not if their values are enough.
    """
    if not ranks.sharded:
        answers: list[Answer[T]] = ranks.gather(_safely(console, task, None) if has_part else Answer())
        if is_enough([answer.value for answer in answers]) or not any(answer.needs_collective for answer in answers):
            return answers
    with ranks.in_lockstep() as vote:
        mine = _safely(console, task, vote)
    return ranks.gather(mine)


def first_obstacle(answers: list[Answer[T]]) -> str:
    """Why there is no answer. A rank that only stopped because another did says the least."""
    return min((each.obstacle for each in answers if each.obstacle), key=lambda why: "other ranks" in why, default="")


def _safely(console: Console, task: Callable[[Vote | None], Answer[T]], vote: Vote | None) -> Answer[T]:
    try:
        return task(vote)
    except NeedsCollective:
        return Answer(needs_collective=True)
    except Unrepeatable as error:
        return Answer(obstacle=str(error))
    except (Exception, Interruption) as error:
        why = f"the replay did not finish: {reason(error)}"
        if isinstance(error, Exception):
            console.unguarded("replay", f"{why}. Training goes on.")
        return Answer(obstacle=why)
