"""The grammar of `--steps`, which every command shares."""

import re
from collections.abc import Iterable, Mapping, Sequence

from yalm_jax.errors import UserError, require
from yalm_jax.excp.history import marks

_PART = re.compile(r"(?P<first>[0-9]{0,18})(\s*:\s*(?P<last>[0-9]{0,18}))?")


def select_steps(wanted: str | Sequence[int] | None, present: Iterable[int], owner: str) -> list[int]:
    """The steps among `present` that `wanted` names, in rising order.

    Args:
        wanted: Step numbers, or text with parts between commas. A part is a step (500), a range with both
            its ends (100:900), an open range (100: or :900), or `all`. Each part must match some step.
            None means the newest.
        present: The steps that there are. If it maps them to their `Step`, a range takes those that the clock
            saved only when it has no others, since a live run may delete them before their turn comes.
        owner: What holds them, for error messages.
    """
    steps = sorted(present)
    require(steps, f"{owner} has no checkpoint yet.")
    parts = wanted.split(",") if isinstance(wanted, str) else list(map(str, () if wanted is None else wanted))
    passing = {n for n in steps if isinstance(present, Mapping) and marks.seems_clock_step(present[n])}
    chosen = set() if parts else {steps[-1]}
    for part in (part.strip().lower() for part in parts):
        match = _PART.fullmatch(":" if part == "all" else part)
        if not part or not match:
            raise UserError(f"--steps takes 500, 100,200, 100:900 or all, not {wanted!r}.")
        first = int(match["first"] or 0)
        last = first if match["last"] is None else int(match["last"] or steps[-1])
        matching = [step for step in steps if first <= step <= last]
        require(matching, f"{owner} has no step {part}. {_describe(steps)}")
        chosen.update(set(matching) - passing or matching)
    return sorted(chosen)


def _describe(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"Its only step is {steps[0]}."
    return f"Its steps lie between {steps[0]} and {steps[-1]}, and `yalm ckpt ls` lists them."
