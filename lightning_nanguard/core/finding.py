"""What a diagnosis found, as labelled facts, and how those are laid out as text."""

import re
import textwrap
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from lightning_nanguard.core import wording

Fact = tuple[str, str]
"""A label, and what was measured."""

PATCH = "Patch"
"""The label of a patch's changed lines, which are shown one by one as they are."""

_WIDTH = 110
_PATCH_LINES = 10
_LABEL_WIDTH = 12
# These hold paths and code to click on or paste, which wrapping would break.
_VERBATIM = {"Where", "Called from", "In backward", "Source", "Paste", "Saved in", "Batch in"}


@dataclass(frozen=True)
class Finding:
    headline: str
    facts: tuple[Fact, ...] = ()

    def adding(self, *facts: tuple[str, str | None]) -> Self:
        """The same with more facts. Empty ones are left out."""
        return type(self)(self.headline, (*self.facts, *((label, text) for label, text in facts if text)))

    def inserting(self, fact: Fact, before: Collection[str]) -> Self:
        """The same with `fact` ahead of the first that has one of the labels in `before`, or else last."""
        place = next((index for index, (label, _) in enumerate(self.facts) if label in before), len(self.facts))
        return type(self)(self.headline, self.facts[:place]).adding(fact, *self.facts[place:])

    def without(self, label: str) -> Self:
        return type(self)(self.headline, tuple(fact for fact in self.facts if fact[0] != label))

    def as_evidence(self) -> str:
        lines = [self.headline, *(f"{label}: {text}" for label, text in self.facts)]
        return "\n".join(line.replace("\n", " ") for line in lines)

    def as_report(self, prefix: str = "") -> str:
        lines = _wrap(prefix + self.headline, "", "  ")
        for label, text in self.facts:
            start = f"  {'' if label == 'Source' else label:<{_LABEL_WIDTH}}"
            if label == PATCH:
                lines += _patch_lines(text.split("\n"), start)
            elif label in _VERBATIM:
                lines.append(start + ("    " if label == "Source" else "") + text.replace("\n", " "))
            else:
                lines += _wrap(text, start, " " * len(start))
        return wording.printable("\n".join(lines))


def _patch_lines(lines: list[str], start: str) -> list[str]:
    if len(lines) > _PATCH_LINES:
        lines = [*lines[: _PATCH_LINES - 1], f"and {len(lines) - _PATCH_LINES + 1} more lines"]
    return [(" " * len(start) if index else start) + line for index, line in enumerate(lines)]


def _wrap(text: str, start: str, margin: str) -> list[str]:
    """Break `text` into lines, but never within a `code span`."""
    glued = re.sub("`[^`]*`", lambda span: span[0].replace(" ", "\0"), wording.printable(text))
    wrapper = textwrap.TextWrapper(_WIDTH, start, margin, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in wrapper.wrap(glued)]
