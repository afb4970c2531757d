"""Sets a run up, resumes it if it has begun, and trains."""

import contextlib
import dataclasses
import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from yalm_jax import excp
from yalm_jax.data.store import TokenStore
from yalm_jax.data.stream import TokenStream, validation_rows
from yalm_jax.data.tokenizer import ByteTokenizer
from yalm_jax.parallel.mesh import build_mesh
from yalm_jax.train.batches import Batch
from yalm_jax.train.checkpoints import Saver, restore_newest
from yalm_jax.train.config import Config
from yalm_jax.train.metrics import MetricsWriter, Row
from yalm_jax.train.run_folder import RunFolder
from yalm_jax.train.sources import find_store, stdlib_store, with_vocabulary
from yalm_jax.train.step import Programs, State
from yalm_jax.train.throughput import peak_flops

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """The counters that, with the state, determine everything a run does next."""

    step: int = 0
    tokens: int = 0
    position: int = 0
    """In the token stream."""


@contextlib.contextmanager
def open_run(config: Config) -> Iterator["Run"]:
    """Every refusal comes before anything is compiled or written."""
    store = find_store(config.data)
    config = with_vocabulary(config, store)
    programs = Programs(config, build_mesh(config.mesh))
    folder = RunFolder(config.run_dir)
    tokenizer = store.tokenizer if store else None if config.data.stdlib_vocab else ByteTokenizer()
    folder.require_compatible(config, tokenizer)
    with excp.lock(folder.checkpoints):
        changed = folder.require_compatible(config, tokenizer)  # another launch may have come between
        yield Run(programs, folder, store or stdlib_store(config.data, folder.path), changed)


class Run:
    def __init__(
        self, programs: Programs, folder: RunFolder, store: TokenStore, changed: dict[str, Any]
    ) -> None:
        self.config, self.programs, self.folder, self.store = programs.config, programs, folder, store
        self.stopped_by: int | None = None
        """The signal that ended training early."""
        self._stream = TokenStream(store.split("train"), self.config.seq_len, self.config.seed)
        rows = validation_rows(store.split("validation"), self.config.seq_len, self.config.eval.tokens)
        self._validation = programs.batcher.place(*rows)
        self._describe()
        self._changed = changed
        self.state, self.progress, self._restored_kind = self._resume()

    def evaluate(self, params: Any) -> Any:
        """The validation loss of these weights, always at the full length."""
        return self.programs.evaluate(params, self._validation)

    def probe(self, state: State) -> Any:
        """The loss by which a save judges its own reconstruction."""
        return self.programs.evaluate(state["params"], self._probe_batch)

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {**self.state, "progress": dataclasses.asdict(self.progress)}

    def train(self, on_row: Callable[[Row], None] = lambda row: None) -> None:
        config, progress, curriculum = self.config, self.progress, self.config.stages()
        steps = range(progress.step + 1, config.last_step + 1)
        if not steps:
            log.info("Nothing to do: the run is at step %d. Raise steps or stop_at to go on.", progress.step)
            return
        self._record_launch()
        shapes = curriculum.shapes(steps[0], steps[-1])
        log.info("Compiling the step for %s.", ", ".join(f"{rows} x {length}" for rows, length in shapes))
        compiled = {shape: self.programs.compile_step(shape) for shape in shapes}
        self.programs.compile_evaluation(self._validation)
        if config.checkpoint.uses_probe:  # now, so that a save on SIGTERM does not wait for the compiler
            self.programs.compile_evaluation(self._probe_batch)
        batches = self.programs.batcher.prefetch(
            self._stream, progress.position, map(curriculum.shape_at, steps)
        )

        with (
            self._stopping_on_signals(),
            contextlib.closing(Saver(self.folder, config.checkpoint, self._new_chain())) as saver,
            contextlib.closing(
                MetricsWriter(self.folder, config, progress.step, self._peak(), on_row)
            ) as metrics,
        ):
            for step, batch in zip(steps, batches, strict=True):
                shape = curriculum.shape_at(step)
                self.state, measured = compiled[shape](self.state, batch)
                progress.step = step
                progress.tokens += shape.tokens
                progress.position += shape.tokens
                if step % config.eval.every == 0 or step == config.steps:
                    measured["val_loss"] = self.evaluate(self.state["params"])
                metrics.add({"step": step, "tokens": progress.tokens, **measured, **shape._asdict()})

                stopping = step == steps[-1] or self.stopped_by is not None
                if stopping or step % config.checkpoint.every == 0:
                    metrics.sync()
                    saver.save(step, self.snapshot())
                if stopping:
                    break
        self.folder.record_event("finish" if progress.step == config.steps else "stop", step=progress.step)
        log.info("Saved step %d of %d in %s.", progress.step, config.steps, self.folder.path)

    def _resume(self) -> tuple[State, Progress, str | None]:
        target = {**self.programs.abstract_state, "progress": dataclasses.asdict(Progress())}
        restored = restore_newest(self.folder, self.config.checkpoint, target)
        if restored is None:
            return self.programs.initial_state(), Progress(), None
        state, kind = restored
        progress = Progress(**state.pop("progress"))
        fidelity = "exact" if kind == "exact" else f"lossy, from a {kind} of the compressed chain"
        log.info("Resuming from step %d (%s).", progress.step, fidelity)
        return state, progress, kind

    def _record_launch(self) -> None:
        self.folder.record_setup(self.config, self.store.tokenizer)
        if self._restored_kind is None:
            self.folder.record_event("start", step=0)
            return
        self.folder.record_event(
            "resume", step=self.progress.step, kind=self._restored_kind, changed=self._changed
        )
        for key, (old, new) in self._changed.items():
            log.info("%s was %s, and is now %s.", key, old, new)

    def _new_chain(self) -> excp.Chain:
        options = self.config.checkpoint
        initial = {"params": self.programs.initial_params} if self.progress.step == 0 else None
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
        rows = validation_rows(
            self.store.split("train"), self.config.seq_len, self.config.checkpoint.probe_tokens
        )
        return self.programs.batcher.place(*rows)

    def _peak(self) -> float | None:
        mesh = self.programs.layout.mesh
        peak = peak_flops(mesh.devices.flat[0].device_kind)
        return peak and peak * mesh.size

    def _describe(self) -> None:
        mesh, count = self.programs.layout.mesh, self.programs.model.count_parameters()
        axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
        log.info("Model: %s parameters in %s.", f"{count:,}", self.config.precision)
        log.info("Devices: %d x %s (%s).", mesh.size, mesh.devices.flat[0].device_kind, axes)
        log.info("Attention kernel: %s.", " and ".join(dict.fromkeys(self.programs.kernels.values())))
        log.info("Data: %s training tokens.", f"{self.store.summaries['train'].tokens:,}")

    @contextlib.contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM saves and stops; a second one ends the process at once."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

        def stop(number: int, _frame: Any) -> None:
            self.stopped_by = number
            for either in before:
                signal.signal(either, signal.SIG_DFL)

        for number in before:
            signal.signal(number, stop)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
