"""Replays on several ranks: each on its own if it can, and otherwise all of them in lockstep."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from lightning_nanguard.diagnosis.replay.mode import Interruption, NeedsCollective, obstacle
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime.loop import Loop

T = TypeVar("T")


def ask_every_rank(
    loop: Loop, replayer: Replayer, task: Callable[[Replayer], T], is_enough: Callable[[list[T | None]], bool] = any
) -> tuple[list[T | None], str]:
    """Return what `task` gave on each rank, and why it gave nothing on some.

    The ranks run it again in lockstep if one needs a collective, unless the values that they have are enough.
    """

    def attempt(replayer: Replayer) -> tuple[T | None, str, bool]:
        try:
            return task(replayer), "", False
        except NeedsCollective:
            return None, "", True
        except (Exception, Interruption) as error:
            if isinstance(error, Exception):
                loop.console.unguarded("replay", f"{obstacle(error)}. Training goes on.")
            return None, obstacle(error), False

    ranks = loop.ranks
    answers = [(None, "", True)] if ranks.sharded else ranks.gather(attempt(replayer))
    if any(needs_others for _, _, needs_others in answers) and not is_enough([value for value, _, _ in answers]):
        with ranks.in_lockstep() as vote:
            mine = attempt(replace(replayer, vote=vote))
        answers = ranks.gather(mine)
    # A rank that only stopped because another did says the least.
    why = min((why for _, why, _ in answers if why), key=lambda why: "other ranks" in why, default="")
    return [value for value, _, _ in answers], why
