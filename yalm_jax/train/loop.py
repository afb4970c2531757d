"""The training loop."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

import jax

from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import show_value
from yalm_jax.parallel.peers import peers
from yalm_jax.run.logs import Row
from yalm_jax.run.phases import Phases
from yalm_jax.run.resolve import HARMLESS_KEYS
from yalm_jax.train.batches import Batch
from yalm_jax.train.data_plan import DataPlan
from yalm_jax.train.monitor.evaluation import Evaluator
from yalm_jax.train.monitor.metrics import MetricsWriter
from yalm_jax.train.monitor.outcome import FitResult, confirm_finished, describe, read_result
from yalm_jax.train.monitor.profile import Profiler
from yalm_jax.train.monitor.wandb import WeightsAndBiases
from yalm_jax.train.programs import Controls
from yalm_jax.train.saving import refill
from yalm_jax.train.saving.probes import ProbeQueue
from yalm_jax.train.saving.resume import Restorer
from yalm_jax.train.saving.saver import Saver
from yalm_jax.train.setup import Setup
from yalm_jax.train.stability.diagnosis import diagnose
from yalm_jax.train.stability.guard import Alarm
from yalm_jax.train.stability.loss_config_hash import loss_config_hash
from yalm_jax.train.stability.pacer import Pacer
from yalm_jax.train.stability.rollback import note_changes, roll_back, settle_guard
from yalm_jax.train.stability.signals import SaveClock, StopRequest

OnStep = Callable[[Row], object]

log = logging.getLogger(__name__)


class Trainer:
    """Making one resumes the run, if it has begun."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.config = setup, setup.config
        self.programs, self.folder = setup.programs, setup.folder
        self.stop = StopRequest()
        self.profiler = Profiler(
            self.config.profile.range, self.folder.tensorboard if self.folder.is_writer else None
        )
        self._watching, self._doing = setup.watchdog.watching, setup.timesheet.doing
        with self._watching("Reading data"), peers.together():
            self.evaluator = Evaluator(self.config, self.programs, setup.corpus, setup.boundary)
        self._probes, self._probes_asked = ProbeQueue(self.evaluator.probe), 0
        self._is_finite = False
        self._clock = SaveClock(self.config.checkpoint.minutes)
        self.restorer = Restorer(
            self.config, self.programs, self.folder, setup.watchdog, setup.phases.is_milestone
        )
        self.state = self.restorer.resume(setup.rollback_log)
        self._data_plan = self._plan(setup.phases)

    def train(self, on_step: OnStep | None = None) -> FitResult:
        """Trains to the last step or to a stop signal, going back whenever the guard raises an alarm."""
        config, folder = self.config, self.folder
        if self.state.progress.step >= config.last_step:
            confirm_finished(self.setup, self.state.progress.step)
            return read_result(self.setup, self.state.progress.step, None)
        with contextlib.ExitStack() as stack:
            stack.callback(folder.publish)
            self._record_launch()
            self._compile()
            stack.enter_context(self.stop.listening())
            wandb = stack.enter_context(contextlib.closing(WeightsAndBiases(config, folder)))
            while alarm := self._train_until_alarm(on_step, wandb):
                with self._doing("rollbacks"):
                    self.state.drop_arrays()
                    self.state = roll_back(self.setup, self.restorer, alarm)
                    self._data_plan = self._plan(self._data_plan.phases)
                    with self._watching("Recording the phases"), peers.together():
                        folder.record_phases(self._data_plan.phases)
                    self._compile()
            step = self.state.progress.step
            self._record("finish" if step == config.steps else "stop")
            with peers.together():  # JAX gives the others only minutes to wait for this one at their exit
                folder.publish()
        result = read_result(self.setup, step, self.stop.agreed)
        if step:
            figures = describe(result, self.setup.rollback_log.lr_factor)
            log.info("Saved step %d of %d in %s. %s", step, config.steps, folder.address, figures)
        return result

    def _train_until_alarm(self, on_step: OnStep | None, wandb: WeightsAndBiases) -> Alarm | None:
        config, state, progress = self.config, self.state, self.state.progress
        if self.stop.is_agreed():
            return None
        if state.dropped:
            refill.refill(state, self._repeat_last_batches)
        shapes = map(config.stages().shape_at, range(progress.step + 1, config.last_step + 1))
        plan = self.setup.rollback_log.place(progress.position, shapes, config.seq_len)
        with (
            self._doing("steps"),
            self._new_saver().running() as saver,
            contextlib.closing(MetricsWriter(self.setup, progress.step, on_step, wandb)) as metrics,
            contextlib.closing(self.profiler),
            contextlib.closing(self.programs.batcher.prefetch(self._data_plan.stream, plan)) as batches,
        ):
            # The host judges each step while the devices run the next, so that they never wait for it.
            running: list[Future[Row]] = []
            pacer = Pacer()
            restored = saved = progress.step
            saver.catch_up(state.to_tree())
            self._clock.restart()
            while step := self._launch_next(batches, pacer, metrics):
                running.append(step)
                alarm = self._judge(running, metrics, leave=1)
                is_last = progress.step == config.last_step
                is_due = is_last or config.checkpoint.is_due(progress.step)
                saving = is_due or self._clock.agreed
                if alarm := alarm or (self._judge(running, metrics, leave=0) if saving else None):
                    return alarm
                probing = self._probes.is_due(self._probes_asked)
                if probing or saving:
                    with self._watching_step():
                        wait(running)  # the probe's weights take the memory that the step frees
                    with self._doing("saves"):
                        if self.stop.is_agreed():
                            break
                saver.mark_healthy(self._healthy_until())
                if probing:
                    with self._doing("saves"), self._watching("A checkpoint's probe"):
                        self._probes.serve_next()
                if saving:
                    saved = self._save(saver, by_clock=not is_due)
                self._clock.may_ask = not saver.is_writing()
                if is_last:
                    break
            if alarm := self._judge(running, metrics, leave=0):
                return alarm
            if progress.step > saved:
                self._save(saver)
            saver.mark_healthy(self._healthy_until())  # only now, so that a stop's save waits for no deletion
            if progress.step > restored:
                with self._doing("saves"):
                    saver.finish(progress.step, state.to_tree())
        return None

    def _launch_next(
        self, batches: Iterator[tuple[int, Shape, Batch]], pacer: Pacer, metrics: MetricsWriter
    ) -> Future[Row] | None:
        """Starts the next step as late as keeps the devices busy, unless a stop has come by then."""
        with self._watching("Reading data"):
            position, shape, batch = next(batches)
        if pacer.is_running:
            with self._watching_step():
                pacer.hold()
        if not self.stop.admits_step():
            return None
        return pacer.launch(shape, lambda: metrics.fetch(self.run_step(position, shape, batch)))

    def _save(self, saver: Saver, by_clock: bool = False) -> int:
        """Saves the newest step, and returns its number."""
        step = self.state.progress.step
        self._record("save", **{"by_clock": True} if by_clock else {})
        with self._doing("saves"):
            (saver.save_by_clock if by_clock else saver.save)(step, self.state.to_tree())
            peers.barrier()  # or a wait for one process's storage would count against the others' next step
        self._clock.restart()
        return step

    def _watching_step(self, step: int | None = None) -> contextlib.AbstractContextManager[None]:
        """Bounds a wait for a step, by default the newest."""
        shape = self.config.stages().shape_at(step or self.state.progress.step)
        return self._watching("A step", shape, is_brief=True)

    def run_step(self, position: int, shape: Shape, batch: Batch) -> Row:
        """Starts the next step, and returns its row, whose values may still be being computed.

        Every step passes through here, so tests and benchmarks wrap it to inject faults and to take times.
        """
        config, state, progress = self.config, self.state, self.state.progress
        progress.step += 1
        progress.tokens += shape.tokens
        progress.position = position + shape.tokens
        program = self.programs.compile_step(shape)
        with self.profiler.step(progress.step, program, lambda: state.arrays), self._watching_step():
            state.arrays, measured = program(state.arrays, batch, self._controls(progress.step, shape))
        if progress.step % config.eval.every == 0 or progress.step == config.steps:
            with self._watching_step():
                jax.block_until_ready(state.arrays)
            with self._doing("evaluation"), self._watching("An evaluation"):
                measured |= self.evaluator.validate(state.arrays["params"])
            measured |= self.setup.corpus.by_source(
                "epochs", self._data_plan.stream.epochs(progress.position)
            )
        counters = {"step": progress.step, "tokens": progress.tokens, "position": position}
        return counters | measured | shape._asdict()

    def _judge(self, running: list[Future[Row]], metrics: MetricsWriter, leave: int) -> Alarm | None:
        """Waits for all but the newest `leave` steps. Every process sees the same rows at the same point."""
        while len(running) > leave:
            with self._watching_step(self.state.guard.memory.step + 1):
                row = running.pop(0).result()
            self._probes_asked = row.pop("probes")
            self._clock.hear(row.pop("save"))
            self._is_finite = math.isfinite(row["loss"] + row["grad_norm"])
            with self._watching("Logging a step, with on_step,"):
                metrics.write(row)
            if row["skipped"]:
                keys = row.keys() & {"step", "position", "loss", "grad_norm", "loss_scale"}
                self.folder.record_event(
                    "skip", level=self.state.guard.memory.level, **{k: row[k] for k in sorted(keys)}
                )
                log.info("Skipped step %(step)d: loss %(loss).4g, gradient norm %(grad_norm).4g.", row)
            self.state.guard.expect(loss_config_hash(self.setup.launch, self._data_plan.phases, row["step"]))
            if alarm := self.state.observe(row):
                alarm = diagnose(self.state.guard, alarm, functools.partial(self._loss_at, row["step"]))
            if alarm:
                return alarm
        return None

    def _healthy_until(self) -> int:
        """The guard's verdict. No steps follow the run's last, so that one goes by those before it."""
        config, guard, step = self.config, self.state.guard, self.state.progress.step
        if not config.guard.enabled:  # even so, a NaN must not displace the last sound checkpoint
            return step if self._is_finite else 0
        set_out_from = self.setup.rollback_log.target
        is_tried = not set_out_from or step > set_out_from + config.guard.patience
        ends_well = step == config.steps and is_tried and not guard.is_near_alarm
        return step if ends_well else guard.healthy_until

    def _loss_at(self, step: int, position: int) -> float:
        """The present loss of a batch of this step's shape. The state stays as it is."""
        state, shape = self.state, self.config.stages().shape_at(step)
        with self._watching("Trying a batch"):
            position = max(position, self._data_plan.readable_from)
            ((_, _, batch),) = self.programs.batcher.prefetch(self._data_plan.stream, [(position, shape)])
            dry_run = self.programs.place_controls(Controls(dry_run=True))
            state.arrays, measured = self.programs.compile_step(shape)(state.arrays, batch, dry_run)
            return float(measured["loss"]) if math.isfinite(measured["grad_norm"]) else math.nan

    def _repeat_last_batches(self) -> None:
        state, step = self.state, self.state.progress.step + 1
        shape = self.config.stages().shape_at(step)
        plan = refill.last_batches(
            self.setup.rollback_log,
            state.progress.position,
            shape,
            self.config.seq_len,
            self._data_plan.readable_from,
        )
        controls = self._controls(step, shape, refill.RATE)
        log.info("Filling the momentum again, from %d earlier batches.", len(plan))
        for _, _, batch in self.programs.batcher.prefetch(self._data_plan.stream, plan):
            with self._watching("Repeating a batch"):
                state.arrays, _ = self.programs.compile_step(shape)(state.arrays, batch, controls)
                jax.block_until_ready(state.arrays)

    def _controls(self, step: int, shape: Shape, rate: float = 1) -> jax.Array:
        setting = loss_config_hash(self.setup.launch, self._data_plan.phases, step)
        repeats = max(self._data_plan.stream.epochs(self.state.progress.position)) >= 1
        controls = self.state.controls(step, shape, setting, repeats)
        return self.programs.place_controls(
            controls._replace(
                lr_factor=rate * self.setup.rollback_log.lr_factor * self._data_plan.ramp_factor(step),
                probes=self._probes.asked,
                save=self._clock.asked,
            )
        )

    def _compile(self) -> None:
        """Compiles all that is to come, so that no new stage or save waits for it."""
        shapes = self.config.stages().shapes(self.state.progress.step + 1, self.config.last_step)
        log.info("Compiling the step for %s.", ", ".join(f"{rows} x {length}" for rows, length in shapes))
        with self.setup.watchdog.exempt():
            self.programs.compile_all(shapes, self.evaluator.batches)
            peers.barrier()

    def _new_saver(self) -> Saver:
        return Saver(
            self.config,
            self.programs,
            self.folder,
            self.setup.watchdog,
            self.stop,
            self._probes,
            self.state,
            self._data_plan.phases.is_milestone,
        )

    def _plan(self, phases: Phases) -> DataPlan:
        """Plans the steps after a restored state, and tells the guard what to expect of them."""
        with self._watching("Reading data"), peers.together():
            data_plan = DataPlan(self.setup, phases, self.state.progress)
        settle_guard(self.setup, data_plan.phases, self.state)
        return data_plan

    def _record_launch(self) -> None:
        setup, state, changed = self.setup, self.state, self._data_plan.changes()
        for key, (old, new) in changed.items():
            if key not in HARMLESS_KEYS:
                log.info("%s was %s, and is now %s.", key, show_value(old), show_value(new))
        of_rate = self._data_plan.announce()
        with self._watching("Recording the launch"), peers.together():
            note_changes(setup, state.progress.step)
            if self.folder.is_writer and self.folder.metrics.path.exists():
                # Before the new phases are recorded, so that a crash leaves no rows that they misdescribe.
                self.folder.metrics.cut_after(state.progress.step)
            # Before the config, from which a run without this record has its first phase.
            self.folder.record_phases(self._data_plan.phases)
            self.folder.record_setup(self.config, setup.corpus.tokenizer)
            if state.kind == "seed":
                self._record("start")
            else:
                self._record("resume", kind=state.kind, changed=changed, **of_rate)
            self.folder.publish()
        if setup.rollback_log.lr_factor != 1:
            log.info(
                "After rollbacks, the learning rate is %.3g times the configured one.",
                setup.rollback_log.lr_factor,
            )

    def _record(self, event: str, **details: object) -> None:
        self.folder.record_event(
            event, step=self.state.progress.step, **details, seconds=self.setup.timesheet.take()
        )
