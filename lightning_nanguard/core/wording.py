"""Numbers, lists and reports as people read them."""

import math
import re
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_nanguard.core.records import Cause, Incident

_WIDTH = 110
_LABEL_WIDTH = 12
# These hold paths and code to click on or paste, which wrapping would break.
_VERBATIM = {"Where", "Called from", "In backward", "Source", "Paste", "Saved in"}
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def number(value: float) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def listing(items: Iterable[object], limit: int = 3) -> str:
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def module_name(name: str | None) -> str:
    return f"module `{name}`" if name else "the LightningModule"


def error_summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a source line cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def evidence(headline: str, facts: Iterable[tuple[str, str]] = ()) -> str:
    """Join a finding into `Cause.evidence`: the answer, then one `Label: text` line per fact."""
    lines = [headline, *(f"{label}: {text}" for label, text in facts)]
    return "\n".join(line.replace("\n", " ") for line in lines)


def headline(cause: "Cause") -> str:
    return (cause.evidence or cause.phase).partition("\n")[0]


def cause_report(cause: "Cause") -> str:
    return _layout(headline(cause), [*_facts(cause), ("Fix", cause.advice)])


def incident_report(incident: "Incident") -> str:
    cause = incident.cause
    when = f"batch {incident.batch_idx:,} of epoch {incident.epoch:,}, global step {incident.global_step:,}"
    if incident.count > 1:
        when = f"{incident.count:,} times, first at {when}"
    affected = incident.parameters and f"{count(len(incident.parameters), 'parameter')}: {listing(incident.parameters)}"
    rows = [
        *_facts(cause),
        ("When", when),
        ("Affected", affected or None),
        ("Guard", incident._outcome),
        ("Fix", cause.advice),
        ("Saved in", incident.path),
    ]
    return _layout(f"NanGuard: {headline(cause)}", rows)


def markdown(incident: "Incident") -> str:
    """The report in a fence that nothing within it can close, so that names and source lines stay text."""
    report = str(incident)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", report)))
    return f"{fence}\n{report}\n{fence}\n"


def _facts(cause: "Cause") -> list[tuple[str, str | None]]:
    lines = (cause.evidence or "").split("\n")[1:]
    return [(label, text) for label, _, text in (line.partition(": ") for line in lines)]


def _wrap(text: str, start: str, margin: str) -> list[str]:
    """Break `text` into lines, but never within a `code span`."""
    glued = re.sub("`[^`]*`", lambda span: span[0].replace(" ", "\0"), printable(text))
    wrapper = textwrap.TextWrapper(_WIDTH, start, margin, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in wrapper.wrap(glued)]


def _layout(title: str, rows: Iterable[tuple[str, str | None]]) -> str:
    lines = _wrap(title, "", "  ")
    for label, text in rows:
        if not text:
            continue
        start = f"  {'' if label == 'Source' else label:<{_LABEL_WIDTH}}"
        if label in _VERBATIM:
            lines.append(start + ("    " if label == "Source" else "") + text)
        else:
            lines += _wrap(text, start, " " * len(start))
    return printable("\n".join(lines))
