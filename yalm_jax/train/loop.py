"""The training loop."""

import contextlib
import logging
from collections.abc import Callable

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.parallel import peers
from yalm_jax.run.logs import Row
from yalm_jax.run.phases import Phases
from yalm_jax.train.batches import Batch
from yalm_jax.train.data_plan import DataPlan
from yalm_jax.train.monitor.dashboards import WeightsAndBiases
from yalm_jax.train.monitor.evaluation import Evaluator
from yalm_jax.train.monitor.metrics import MetricsWriter
from yalm_jax.train.monitor.outcome import FitResult, confirm_finished, describe, read_result
from yalm_jax.train.monitor.profile import Profiler
from yalm_jax.train.pipeline import Pipeline
from yalm_jax.train.recording import record_launch
from yalm_jax.train.saves import Saves
from yalm_jax.train.saving.resume import Restorer
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.guard import Alarm
from yalm_jax.train.stability.rollback import roll_back
from yalm_jax.train.stability.signals import StopRequest
from yalm_jax.train.stability.supervisor import Supervisor

OnStep = Callable[[Row], object]

log = logging.getLogger(__name__)


class Trainer:
    """Making one resumes the run, if it has begun. Every process makes one, and makes the same calls."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.config = setup, setup.config
        self.programs, self.folder = setup.programs, setup.folder
        self.stop = StopRequest()
        self.profiler = Profiler(
            self.config.profile.range, self.folder.tensorboard if self.folder.is_writer else None
        )
        with setup.watchdog.watching("Reading data"), peers.together():
            self.evaluator = Evaluator(self.config, self.programs, setup.corpus, setup.boundary)
        self.saves = Saves(setup, self.stop, self.evaluator.probe)
        self.restorer = Restorer(
            self.config, self.programs, self.folder, setup.watchdog, setup.phases.is_milestone
        )
        self.state = self.restorer.resume(setup.rollback_log)
        self._plan_ahead(setup.phases)

    def train(self, on_step: OnStep | None = None) -> FitResult:
        """Trains to the last step or to a stop signal, going back whenever the guard raises an alarm."""
        setup, config, folder = self.setup, self.config, self.folder
        if self.state.progress.step >= config.last_step:
            confirm_finished(setup, self.state.progress.step)
            return read_result(setup, self.state.progress.step, None)
        with contextlib.ExitStack() as stack:
            stack.callback(folder.publish)
            record_launch(setup, self.plan, self.state)
            self._compile()
            stack.enter_context(self.stop.listening())
            wandb = stack.enter_context(contextlib.closing(WeightsAndBiases(config, folder)))
            while alarm := self._train_until_alarm(on_step, wandb):
                with setup.timesheet.doing("rollbacks"):
                    self._go_back(alarm)
            step = self.state.progress.step
            setup.record_event("finish" if step == config.steps else "stop", step)
            with peers.together():  # JAX gives the others only minutes to wait for this one at their exit
                folder.publish()
        result = read_result(setup, step, self.stop.agreed)
        if step:
            figures = describe(result, setup.rollback_log.lr_factor)
            log.info("Saved step %d of %d in %s. %s", step, config.steps, folder.address, figures)
        return result

    def _train_until_alarm(self, on_step: OnStep | None, wandb: WeightsAndBiases) -> Alarm | None:
        """The loop itself. It returns None once the last step, or the one that a stop came at, is saved."""
        setup, saves, supervisor, progress = self.setup, self.saves, self.supervisor, self.state.progress
        if self.stop.is_agreed():
            return None
        supervisor.refill_momentum()
        with (
            setup.timesheet.doing("steps"),
            saves.running(self.state, self.plan.phases),
            contextlib.closing(MetricsWriter(setup, progress.step, on_step, wandb)) as metrics,
            contextlib.closing(self.profiler),
            contextlib.closing(self.plan.batches()) as batches,
        ):
            steps = Pipeline(setup, self.stop, metrics, saves, supervisor)
            while progress.step < self.config.last_step and steps.launch(self.run_step, batches):
                # The host judges each step while the devices run the next, so that they never wait for it.
                alarm = steps.judge(leave=1)
                if not alarm and saves.is_due():  # only a step that has been judged is saved
                    alarm = steps.judge(leave=0)
                if alarm:
                    return alarm
                if saves.needs_devices():
                    steps.wait()
                    if saves.yields_to_stop():
                        break
                saves.after_step(supervisor.healthy_until())
            if alarm := steps.judge(leave=0):
                return alarm
            saves.finish(supervisor.healthy_until())
        return None

    def run_step(self, position: int, shape: Shape, batch: Batch) -> Row:
        """Starts the next step, and returns its row, whose values may still be being computed.

        Every step passes through here, so tests and benchmarks wrap it to inject faults and to take times.
        """
        state, progress = self.state, self.state.progress
        progress.step += 1
        progress.tokens += shape.tokens
        progress.position = position + shape.tokens
        train_step = self.programs.compile_step(shape)
        controls = self.saves.with_requests(self.supervisor.controls(progress.step, shape))
        with (
            self.profiler.step(progress.step, train_step, lambda: state.arrays),
            self.setup.watching_step(shape),
        ):
            state.arrays, measured = train_step(state.arrays, batch, self.programs.place_controls(controls))
        if progress.step % self.config.eval.every == 0 or progress.step == self.config.steps:
            measured |= self._evaluate(shape)
        counters = {"step": progress.step, "tokens": progress.tokens, "position": position}
        return counters | measured | shape._asdict()

    def _evaluate(self, shape: Shape) -> Row:
        """The validation losses after the newest step, which has this shape, and the epochs so far."""
        setup, state = self.setup, self.state
        with setup.watching_step(shape):
            jax.block_until_ready(state.arrays)
        with setup.timesheet.doing("evaluation"), setup.watchdog.watching("An evaluation"):
            losses = self.evaluator.validate(state.arrays["params"])
        return losses | setup.corpus.by_source("epochs", self.plan.stream.epochs(state.progress.position))

    def _go_back(self, alarm: Alarm) -> None:
        self.state.drop_arrays()
        self.state = roll_back(self.setup, self.restorer, alarm)
        self._plan_ahead(self.plan.phases)
        with self.setup.watchdog.watching("Recording the phases"), peers.together():
            self.folder.record_phases(self.plan.phases)
        self._compile()

    def _plan_ahead(self, phases: Phases) -> None:
        """Plans the steps that follow a restored state."""
        with self.setup.watchdog.watching("Reading data"), peers.together():
            self.plan = DataPlan(self.setup, phases, self.state.progress)
        self.supervisor = Supervisor(self.setup, self.plan, self.state)

    def _compile(self) -> None:
        """Compiles all that is to come, so that no new stage or save waits for it."""
        shapes = self.config.stages().shapes(self.state.progress.step + 1, self.config.last_step)
        log.info("Compiling the step for %s.", ", ".join(f"{rows} x {length}" for rows, length in shapes))
        with self.setup.watchdog.exempt():
            self.programs.compile_all(shapes, self.evaluator.batches)
            peers.barrier()
