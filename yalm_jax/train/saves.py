"""When the loop saves, and lends the devices to a save's probe. `saving/` does the work."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from yalm_jax.excp.chain.probing import Routed
from yalm_jax.parallel import peers
from yalm_jax.run.logs import Row
from yalm_jax.run.phases import Phases
from yalm_jax.train.saving.probes import ProbeQueue
from yalm_jax.train.saving.saver import Saver
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.signals import SaveClock, StopRequest
from yalm_jax.train.state import RunState
from yalm_jax.train.step import Controls


class Saves:
    """Any process may ask for a probe, or for a save by its clock. The step carries the request to all."""

    def __init__(self, setup: Setup, stop: StopRequest, probe: Callable[[Any], np.ndarray | Routed]) -> None:
        self._setup, self._stop = setup, stop
        self._probes, self._probes_asked = ProbeQueue(probe), 0
        self._clock = SaveClock(setup.config.checkpoint.minutes)

    @contextlib.contextmanager
    def running(self, state: RunState, phases: Phases) -> Iterator[None]:
        """Spans the steps from a restored state to the launch's end or a rollback."""
        self._state, self._restored_step, self._saved_step = state, state.progress.step, state.progress.step
        self._saver = Saver(self._setup, self._stop, self._probes, state, phases.is_milestone)
        with self._saver.running():
            self._saver.catch_up(state.to_tree())
            self._clock.restart()
            yield

    def with_requests(self, controls: Controls) -> Controls:
        return controls._replace(probes=self._probes.asked, save=self._clock.asked)

    def hear_requests(self, row: Row) -> None:
        """Takes all processes' requests out of a step's row."""
        self._probes_asked = row.pop("probes")
        self._clock.hear(row.pop("save"))

    def is_due(self) -> bool:
        """Whether the newest step is to be saved."""
        return self._is_scheduled() or self._clock.agreed

    def needs_devices(self) -> bool:
        """Whether the running step must end first. A probe's weights take the memory that it frees."""
        return self.is_due() or self._probes.is_due(self._probes_asked)

    def yields_to_stop(self) -> bool:
        """Whether a stop has come, whose own save must not wait for this work."""
        with self._setup.timesheet.doing("saves"):
            return self._stop.is_agreed()

    def after_step(self, healthy_until: int) -> None:
        """Serves a probe and saves, if either is due."""
        self._saver.mark_healthy(healthy_until)
        if self._probes.is_due(self._probes_asked):
            with self._setup.timesheet.doing("saves"), self._setup.watchdog.watching("A checkpoint's probe"):
                self._probes.serve_next()
        if self.is_due():
            self._save(by_clock=not self._is_scheduled())
        self._clock.may_ask = not self._saver.is_writing()

    def finish(self, healthy_until: int) -> None:
        """Saves the newest step if it has not been, and waits until that is stored."""
        step = self._state.progress.step
        if step > self._saved_step:
            self._save(by_clock=False)
        self._saver.mark_healthy(healthy_until)  # only now, so that a stop's save waits for no deletion
        if step > self._restored_step:
            with self._setup.timesheet.doing("saves"):
                self._saver.finish(step, self._state.to_tree())

    def _is_scheduled(self) -> bool:
        config, step = self._setup.config, self._state.progress.step
        return step == config.last_step or config.checkpoint.is_due(step)

    def _save(self, by_clock: bool) -> None:
        step = self._saved_step = self._state.progress.step
        self._setup.record_event("save", step, **({"by_clock": True} if by_clock else {}))
        with self._setup.timesheet.doing("saves"):
            save = self._saver.save_by_clock if by_clock else self._saver.save
            save(step, self._state.to_tree())
            peers.barrier()  # or a wait for one process's storage would count against the others' next step
        self._clock.restart()
