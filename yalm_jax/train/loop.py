"""Resumes a run if it has begun, trains, and goes back when the guard raises an alarm."""

import contextlib
import dataclasses
import functools
import logging
import operator
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from yalm_jax import excp
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.schema import Config
from yalm_jax.data.corpus import Corpus
from yalm_jax.data.stream import validation_rows
from yalm_jax.excp.arrays import collectives
from yalm_jax.parallel.hardware import peak_flops
from yalm_jax.run.folder import RunFolder
from yalm_jax.train.fine_tuning import first_state
from yalm_jax.train.guard import Alarm, Guard, Limits, Memory
from yalm_jax.train.loss_setting import first_release_setting, loss_setting
from yalm_jax.train.monitor.metrics import MetricsWriter, Row
from yalm_jax.train.monitor.profile import Profiler
from yalm_jax.train.monitor.wandb import WeightsAndBiases
from yalm_jax.train.rollback import choose_target, finish_rewind, rewind
from yalm_jax.train.saver import Saver, restore_newest
from yalm_jax.train.signals import StopRequest
from yalm_jax.train.step.batches import Batch
from yalm_jax.train.step.programs import Controls, State, TrainingPrograms

MAX_DOUBLINGS = 20

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """The counters that, with the state and the ledger, determine everything a run does next."""

    step: int = 0
    tokens: int = 0
    position: int = 0
    """In the token stream."""


class Run:
    state: State
    progress: Progress
    _guard: Guard
    _restored_kind: str | None

    def __init__(
        self,
        config: Config,
        programs: TrainingPrograms,
        folder: RunFolder,
        corpus: Corpus,
        changed: dict[str, Any],
    ) -> None:
        self.config, self.programs, self.folder, self.corpus = config, programs, folder, corpus
        self.stop = StopRequest()
        self.profiler = Profiler(self.config.profile.range, folder.tensorboard if folder.is_writer else None)
        self._stream = corpus.stream(config.seq_len, config.seed)
        held_out = (source.store.split("validation") for source in corpus.sources)
        self._validation = [
            programs.batcher.place(*validation_rows(split, config.seq_len, config.eval.tokens))
            for split in held_out
        ]
        # A background save runs the probe, and all devices must get the two programs in the same order.
        self._launching = threading.Lock()
        self._changed, self._ledger = changed, folder.read_ledger()
        self._earlier_setting = (
            first_release_setting(folder.read_config(), config) if folder.steps() else None
        )
        self._resume()

    def validate(self, params: Any) -> Row:
        """These weights' `val_loss`, always at the full length. Several sources count by their weights."""
        with self._launching:
            losses = [self.programs.evaluate(params, batch) for batch in self._validation]
            mean = sum(map(operator.mul, self.corpus.mixture.shares, losses)) if losses[1:] else losses[0]
        return {"val_loss": mean} | self.corpus.by_source("val_loss", losses)

    def probe(self, state: State) -> Any:
        """The loss by which a save judges its own reconstruction."""
        with self._launching:
            return self.programs.evaluate(state["params"], self._probe_batch)

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return self.state | _counters(self.progress, self._guard.memory)

    def train(self, on_row: Callable[[Row], None] = lambda row: None) -> None:
        config, folder = self.config, self.folder
        if self.progress.step >= config.last_step:
            log.info(
                "Nothing to do: the run is at step %d. Raise steps or stop_at to go on.", self.progress.step
            )
            return
        self._record_launch()
        self._compile()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stop.listening())
            stack.callback(folder.publish)
            wandb = WeightsAndBiases(config, folder) if config.wandb.project and folder.is_writer else None
            stack.enter_context(contextlib.closing(wandb) if wandb else contextlib.nullcontext())
            while alarm := self._train_until_alarm(on_row, wandb):
                self._roll_back(alarm)
            step = self.progress.step
            folder.record_event("finish" if step == config.steps else "stop", step=step)
        log.info("Saved step %d of %d in %s.", step, config.steps, folder.address)

    def _train_until_alarm(
        self, on_row: Callable[[Row], None], wandb: WeightsAndBiases | None
    ) -> Alarm | None:
        config, progress = self.config, self.progress
        steps = range(progress.step + 1, config.last_step + 1)
        plan = self._ledger.place(progress.position, map(config.stages().shape_at, steps), config.seq_len)
        with (
            contextlib.closing(Saver(self.folder, config.checkpoint, self._new_chain())) as saver,
            contextlib.closing(
                MetricsWriter(self.folder, config, progress.step, self._peak(), on_row, wandb)
            ) as metrics,
            contextlib.closing(self.profiler),
        ):
            # The host judges each step while the devices run the next, so that they never wait for it.
            running: list[Future[Row]] = []
            for position, shape, batch in self.programs.batcher.prefetch(self._stream, plan):
                running.append(metrics.fetch(self._launch(position, shape, batch)))
                alarm = self._judge(running, metrics, leave=1)
                stopping = progress.step == config.last_step or self.stop.agreed is not None
                saving = stopping or progress.step % config.checkpoint.every == 0
                if alarm := alarm or (self._judge(running, metrics, leave=0) if saving else None):
                    return alarm
                is_final = progress.step == config.steps or not config.guard.enabled
                saver.mark_healthy(progress.step if is_final else self._guard.healthy_until)
                if saving:
                    metrics.sync()
                    saver.save(progress.step, self.snapshot())
                if stopping:
                    break
        saver.require_saved()
        return None

    def _launch(self, position: int, shape: Shape, batch: Batch) -> Row:
        config, progress = self.config, self.progress
        progress.step += 1
        progress.tokens += shape.tokens
        progress.position = position + shape.tokens
        limits, step = self._guard.limits(progress.step, shape), self.programs.compile_step(shape)
        with self.profiler.step(progress.step, step, lambda: self.state), self._launching:
            self.state, measured = step(self.state, batch, self._controls(limits))
        if progress.step % config.eval.every == 0 or progress.step == config.steps:
            measured |= self.validate(self.state["params"])
            measured |= self.corpus.by_source("epochs", self._stream.epochs(progress.position))
        counters = {"step": progress.step, "tokens": progress.tokens, "position": position}
        return counters | measured | shape._asdict()

    def _judge(self, running: list[Future[Row]], metrics: MetricsWriter, leave: int) -> Alarm | None:
        """Waits for all but the newest `leave` steps. Every process sees the same rows at the same point."""
        while len(running) > leave:
            row = running.pop(0).result()
            metrics.write(row)
            self.stop.hear(row["stop"])
            if row["skipped"]:
                evidence = {
                    key: row[key]
                    for key in ("step", "position", "loss", "grad_norm", "loss_scale")
                    if key in row
                }
                self.folder.record_event("skip", level=self._guard.memory.level, **evidence)
                log.info(
                    "Skipped step %d: loss %.4g, gradient norm %.4g.",
                    row["step"],
                    row["loss"],
                    row["grad_norm"],
                )
            if alarm := self._guard.observe(row):
                return alarm
        return None

    def _roll_back(self, alarm: Alarm) -> None:
        config, ledger = self.config, self._ledger
        shape = config.stages().shape_at(alarm.step)
        blame_data = alarm.cause == "spikes" and self._weights_are_sound(shape)
        target = choose_target(self.folder, ledger, alarm, config, blame_data)
        if ledger.tries > 1 and not blame_data:
            ledger.lr_factor *= config.guard.lr_factor
        # Bad data may go on, so each further try looks twice as far for its end.
        ahead = config.guard.patience * 2 ** min(ledger.tries - 1, MAX_DOUBLINGS) if blame_data else 0
        ledger.decision = dataclasses.asdict(alarm) | {
            "blame": "data" if blame_data else "weights",
            "skip_until": alarm.position + (1 + ahead) * shape.tokens,
        }
        log.warning("At step %d, %s.", alarm.step, alarm)
        del self.state  # there may be no room for two
        collectives.anywhere(False)  # every process has listed the steps
        rewind(self.folder, ledger, target, keep_exact=False)
        self._resume()

    def _carry_out(self, decision: dict[str, Any]) -> None:
        """The part of a rollback that needs the restored position, in this launch or after a kill."""
        ledger, progress = self._ledger, self.progress
        ledger.skip(progress.position, max(progress.position, decision["skip_until"]))
        ledger.decision = None
        outcome = {
            "to_step": progress.step,
            "kind": self._restored_kind or "seed",
            "rollback": ledger.rollbacks,
            "tries": ledger.tries,
            "skips": ledger.skips,
            "lr_factor": ledger.lr_factor,
        }
        self.folder.record_event("rollback", **decision | outcome)
        self.folder.record_ledger(ledger)
        place = f"step {progress.step}" if progress.step else "the seed"
        log.warning("Went back to %s, and on past that data at %.3g times the rate.", place, ledger.lr_factor)

    def _weights_are_sound(self, shape: Shape) -> bool:
        """Whether the last batch that passed still does. The state is about to be dropped in any case."""
        memory = self._guard.memory
        ((_, _, batch),) = self.programs.batcher.prefetch(self._stream, [(memory.sound_position, shape)])
        limits = self._guard.limits(memory.step + 2, shape)
        self.state, measured = self.programs.compile_step(shape)(self.state, batch, self._controls(limits))
        return not measured["skipped"]

    def _controls(self, limits: Limits) -> Any:
        return self.programs.place_controls(Controls(*limits, self._ledger.lr_factor, self.stop.asked))

    def _resume(self) -> None:
        config = self.config
        collectives.anywhere(False)  # every process has read the folder, so the first may now write to it
        finish_rewind(self.folder, self._ledger)
        collectives.anywhere(False)
        blank = _counters(Progress(), Memory.new(config.model.layers))
        restored = restore_newest(self.folder, config.checkpoint, self.programs.abstract_state | blank)
        self.state, self._restored_kind = restored or (first_state(self.programs) | blank, None)
        self.progress, memory = Progress(**self.state.pop("progress")), Memory(**self.state.pop("guard"))
        self._guard = Guard(config.guard, memory, config.model.vocab_size)
        is_lossy = self._restored_kind in ("key", "delta")
        self._guard.expect(loss_setting(config, self.corpus), self._earlier_setting)
        if is_lossy:
            self._guard.settle(bounded=self._ledger.decision is not None)
        if restored:
            fidelity = f"lossy, from a {self._restored_kind} of the compressed chain" if is_lossy else "exact"
            log.info("Resuming from step %d (%s).", self.progress.step, fidelity)
        if self._ledger.decision:
            self._carry_out(self._ledger.decision)

    def _compile(self) -> None:
        """Everything now, so that neither a new stage, a rollback nor a save on SIGTERM waits for it."""
        earliest = max((step for step in self.folder.steps() if step <= self._guard.healthy_until), default=0)
        first = earliest if self.config.guard.enabled else self.progress.step
        shapes = self.config.stages().shapes(first + 1, self.config.last_step)
        log.info("Compiling the step for %s.", ", ".join(f"{rows} x {length}" for rows, length in shapes))
        probes = [self._probe_batch] if self.config.checkpoint.uses_probe else []
        self.programs.compile_all(shapes, [*self._validation, *probes])

    def _record_launch(self) -> None:
        self.folder.record_setup(self.config, self.corpus.tokenizer)
        if self._restored_kind is None:
            self.folder.record_event("start", step=0)
        else:
            kind, changed = self._restored_kind, self._changed
            self.folder.record_event("resume", step=self.progress.step, kind=kind, changed=changed)
        for key, (old, new) in self._changed.items():
            log.info("%s was %s, and is now %s.", key, old, new)
        if "data.sources" in self._changed:
            log.warning(
                "Each source goes on as if it had always had this weight, so some text may come again."
            )
        self._changed = {}
        if self._ledger.lr_factor != 1:
            log.info(
                "After rollbacks, the learning rate is %.3g times the configured one.", self._ledger.lr_factor
            )
        self.folder.publish()

    def _new_chain(self) -> excp.Chain:
        options = self.config.checkpoint
        is_seeded = self.progress.step == 0 and self.config.init.path is None
        initial = {"params": self.programs.initial_params} if is_seeded else None
        return excp.Chain(
            options.codec,
            bits=options.bits,
            probe=self.probe if options.uses_probe else None,
            max_loss_rise=options.max_loss_rise,
            keyframe_every=options.keyframe_every,
            initial=initial,
        )

    @functools.cached_property
    def _probe_batch(self) -> Batch:
        """Training text, so that the validation loss stays an independent check of the checkpoints."""
        rows = self.corpus.rows("train", self.config.seq_len, self.config.checkpoint.probe_tokens)
        return self.programs.batcher.place(*rows)

    def _peak(self) -> float | None:
        mesh = self.programs.layout.mesh
        peak = peak_flops(mesh.devices.flat[0].device_kind)
        return peak and peak * mesh.size


def _counters(progress: Progress, memory: Memory) -> dict[str, Any]:
    return {"progress": dataclasses.asdict(progress), "guard": dataclasses.asdict(memory)}
