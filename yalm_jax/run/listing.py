"""What a launch knows of its folder of checkpoints, so that it lists the whole history only once."""

import threading

from yalm_jax import storage
from yalm_jax.excp.format import Step, list_directories
from yalm_jax.run.checkpoints import CHAIN


class Listing:
    """The directories of a folder in which no other job saves. In a bucket, a listing covers every blob.

    Until the first save, only those that it is told of are looked into again. From then on it also asks
    which names there are, and looks into all but the steps that hold their compressed tier alone. Those
    are most of a history, and nothing is taken out of one short of deleting it.
    """

    def __init__(self, checkpoints: str) -> None:
        self._checkpoints, self._lock = checkpoints, threading.Lock()
        self._known: dict[str, Step] | None = None
        self._changed: set[str] = set()
        self._is_saving = False

    def directories(self) -> list[Step]:
        """Every directory that holds files. A listing that fails raises, and is not remembered."""
        with self._lock:
            if self._known is None:
                known = {step.name: step for step in list_directories(self._checkpoints)}
            else:
                known = self._brought_up_to_date(self._known)
            self._known, self._changed = known, set()
            return list(known.values())

    def note_change(self, name: str) -> None:
        with self._lock:
            self._changed.add(name)

    def note_save(self, step: int) -> None:
        """Call it after writing into a step, whether or not that succeeded."""
        self._is_saving = True
        self.note_change(str(step))

    def forget(self) -> None:
        with self._lock:
            self._known = None

    def _brought_up_to_date(self, known: dict[str, Step]) -> dict[str, Step]:
        names = set(storage.children(self._checkpoints)) if self._is_saving else known.keys() | self._changed
        steps = {name: Step(self._checkpoints, name) for name in sorted(names)}
        for name in (names & known.keys()) - self._changed:
            if not self._is_saving or (known[name].is_committed() and known[name].all_items() == [CHAIN]):
                steps[name] = known[name]
        return {name: step for name, step in steps.items() if step.files}
