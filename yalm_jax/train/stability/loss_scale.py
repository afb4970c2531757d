"""Dynamic loss scaling, which keeps fp16 gradients between underflow and overflow."""

import dataclasses
import math

from yalm_jax.run.logs import Row

FIRST_SCALE, MAX_SCALE, STEPS_TO_DOUBLE = 2.0**16, 2.0**30, 200


@dataclasses.dataclass
class LossScale:
    value: float = FIRST_SCALE
    changed_at: int = 0
    previous: float = FIRST_SCALE
    """The value before the newest step was observed."""

    def observe(self, row: Row) -> bool:
        """Follows a step, and returns whether only its gradient overflowed, which a lower scale will mend."""
        self.previous = self.value
        if "loss_scale" not in row:
            return False
        used = row["loss_scale"]
        overflowed = math.isfinite(row["loss"]) and not math.isfinite(row["grad_norm"]) and used > 1
        if overflowed:
            self.value, self.changed_at = max(1.0, used / 4), row["step"]
        elif row["step"] - self.changed_at >= STEPS_TO_DOUBLE:
            self.value, self.changed_at = min(2 * self.value, MAX_SCALE), row["step"]
        return overflowed
