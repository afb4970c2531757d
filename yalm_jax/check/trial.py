"""Checks that use the trainer itself: its data, its storage, a few steps, and their checkpoints."""

import dataclasses
import hashlib
import math
import os
import resource
import secrets
import signal
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from yalm_jax import storage
from yalm_jax.check.processes import on_each_process, some
from yalm_jax.config.schema import Config, ProfileConfig, WandbConfig
from yalm_jax.data.stream import validation_rows
from yalm_jax.errors import UserError, require
from yalm_jax.excp.history import CHAIN, History
from yalm_jax.parallel import peers
from yalm_jax.parallel.hardware import GIB, Target
from yalm_jax.plan.roofline import step_seconds
from yalm_jax.plan.storage import grace_advice
from yalm_jax.run.corpus import find_corpus, with_vocabulary, with_whole_conversations
from yalm_jax.run.logs import Row
from yalm_jax.run.start import with_start_architecture
from yalm_jax.storage.staging import PARTIAL
from yalm_jax.train.loop import Trainer
from yalm_jax.train.memory import estimate_bytes, unmodelled_rules
from yalm_jax.train.step import State

STEPS = 6
"""Until the trial's preemption. One more follows its resume."""
SAMPLED_TOKENS = 1 << 14


def check_data(config: Config) -> tuple[Config, str]:
    """Every process reads the same tokens from each split. Also returns the config with its vocabulary."""
    with peers.together():
        config = with_start_architecture(config)

    def sample() -> tuple[int, str, str]:
        nonlocal config
        corpus = find_corpus(config.data)
        config = with_whole_conversations(config, corpus)
        vocab_size = with_vocabulary(config, corpus).model.vocab_size
        if corpus is None:
            return vocab_size, "", "The run makes its own from the standard library"
        digest, sizes = hashlib.sha256(), []
        for name, _, store in corpus.sources:
            for split in ("train", "validation"):
                digest.update(
                    validation_rows(store.split(split), config.seq_len, SAMPLED_TOKENS)[0].tobytes()
                )
            sizes.append(f"{name} has {store.summaries['train'].tokens:,} training tokens")
        return vocab_size, digest.hexdigest(), some(sizes)

    samples = on_each_process(sample)
    odd = [f"process {index}" for index, one in enumerate(samples) if one != samples[0]]
    require(not odd, f"The data of {some(odd)} differs from process 0's. Give every host the same files.")
    vocab_size, _, found = samples[0]
    model = dataclasses.replace(config.model, vocab_size=vocab_size)
    return dataclasses.replace(config, model=model), f"{found}, for a vocabulary of {vocab_size:,}."


def scratch_folder(run_dir: str) -> str:
    """A new hidden name on the run's storage: in its folder, or else in the nearest folder above it."""

    def choose() -> str:
        parent = storage.absolute(run_dir)
        while storage.is_local(parent) and not os.path.lexists(parent):
            parent = os.path.dirname(parent)
        return f"{parent}/{PARTIAL}-check-{secrets.token_hex(4)}"

    return peers.on_first(choose)


def check_storage(run_dir: str, scratch: str) -> str:
    """Every process can write and commit on the run's storage, as each launch requires."""
    try:
        with History(f"{scratch}/checkpoints").writing():
            pass
    except OSError as error:
        raise UserError(
            f"{str(error).rstrip('.')}. Set run_dir to a folder or a bucket that every host can write to."
        ) from None
    return f"Every process can write beside {run_dir}, and process 0 commits what they wrote."


def trial_config(config: Config, scratch: str) -> Config:
    """The config at its final batch shape, for a few steps and two saves, all inside `scratch`."""
    return dataclasses.replace(
        config,
        run_dir=scratch,
        steps=max(config.steps, STEPS + 1),
        tokens=None,
        epochs=None,
        stop_at=STEPS + 1,
        curriculum=(),
        checkpoint=dataclasses.replace(
            config.checkpoint,
            every=STEPS + 1,
            minutes=None,
            exact_every=None,
            keep_every=None,
            keep_last=None,
        ),
        profile=ProfileConfig(),
        wandb=WandbConfig(),
        watchdog=dataclasses.replace(config.watchdog, seconds=0),  # the check has its own deadline
    )


def check_steps(
    given: Config, trainer: Trainer, target: Target | None, on_speed: Callable[[str], None]
) -> str:
    """A few steps run with a finite loss, and are preempted. Reports their speed, memory and needed grace.

    `given` is the config of the real run. `on_speed` is told the speed before anything is saved.
    """
    rows: list[Row] = []
    signalled = math.inf

    def note(row: Row) -> None:
        nonlocal signalled
        rows.append(row)
        require(
            math.isfinite(row["loss"]),
            f"The loss of step {row['step']} is {row['loss']}. Lower optimizer.lr, and see the checks above.",
        )
        # The next step has just begun, which is the worst moment. SIGTERM stays free to end the check.
        if row["step"] == STEPS - 1:
            on_speed(_describe_speed(trainer, target, rows))
            signalled = time.monotonic()
            if not trainer.stop.heard:  # another process may have been first
                signal.raise_signal(signal.SIGINT)

    is_saved = True
    try:
        trainer.train(note)
    except UserError:  # if only the save failed, `check_checkpoint` reports it
        if not (len(rows) >= STEPS and math.isfinite(rows[-1]["loss"])):
            raise
        is_saved = False
    waited = time.monotonic() - signalled
    if trainer.stop.agreed and (len(rows) < STEPS or trainer.stop.heard == signal.SIGTERM):
        raise SystemExit(128 + trainer.stop.heard)

    shape = trainer.config.stages().final
    estimate = estimate_bytes(trainer.programs.sharding_plan, jax.default_backend()).total
    planned = f" (the planner estimates {estimate / GIB:.3g} for a device's arrays)"
    holder = "process, with Python and the compiler" if jax.default_backend() == "cpu" else "device"
    peak = max(on_each_process(_peak_memory))
    found = (
        f"{len(rows)} steps of {shape.batch_size} x {shape.seq_len} tokens took the loss from "
        f"{rows[0]['loss']:.3f} to {rows[-1]['loss']:.3f}, at {_describe_speed(trainer, target, rows)}. "
        f"Peak memory of a {holder}: {peak / GIB:.3g} GiB"
        f"{'' if unmodelled_rules(trainer.programs.sharding_plan) else planned}."
    )
    if is_saved:
        grace = max(peers.all_gather(waited))
        found += f" A preemption needed {grace:.3g} s of grace, for a step and its exact save. "
        found += grace_advice(given, grace)
    return found.strip()


def check_checkpoint(stopped: Trainer) -> str:
    """The preempted trial resumes from the same bits, saves one more step, and restores its lossy copy."""
    _saved_events(stopped)
    true_sums = _checksums(stopped.state.arrays)
    stopped.state.drop_arrays()
    trainer = Trainer(stopped.setup)
    _require_restored(_checksums(trainer.state.arrays) == true_sums, "exact")
    trainer.train()
    if trainer.stop.agreed:
        raise SystemExit(128 + trainer.stop.agreed)
    seconds = _saved_events(trainer)[-1]["seconds"].get("saves", 0)  # since the event that precedes the save
    found = f"The exact copy restores bit for bit. One step later, the saves ended in {seconds:.3g} s."
    if not trainer.config.checkpoint.chosen_codec().is_lossy:
        return found
    last = trainer.state.progress.step
    true_loss = trainer.evaluator.validate(trainer.state.arrays["params"])["val_loss"]
    trainer.state.drop_arrays()
    restored = trainer.restorer.restore(f"{trainer.folder.checkpoints}/{last}/{CHAIN}")
    loss = trainer.evaluator.validate(restored.arrays["params"])["val_loss"]
    _require_restored(math.isfinite(loss), "compressed")
    return f"{found} The compressed copy restores to a validation loss of {loss:.4f}, for {true_loss:.4f}."


def _describe_speed(trainer: Trainer, target: Target | None, rows: list[Row]) -> str:
    """Of the median step before the signal. The first is left out, as it warms up."""
    timed = sorted(rows[1 : STEPS - 1], key=lambda row: row["tokens_per_second"])
    middle, shape = timed[len(timed) // 2], trainer.config.stages().final
    speed = f"{middle['tokens_per_second']:,.0f} tokens/s"
    if middle["mfu"]:
        speed += f" and MFU {middle['mfu']:.1%}"
    if not target:
        return f"{speed} (the planner does not know this device, for an estimate)"
    if unmodelled_rules(trainer.programs.sharding_plan):
        return f"{speed} (the planner has no estimate for these sharding rules)"
    planned = shape.tokens / step_seconds(trainer.programs.sharding_plan, target, shape)
    return f"{speed} (the planner estimates {planned:,.0f} tokens/s)"


def _saved_events(trainer: Trainer) -> list[Row]:
    """The trial's events. It raises if they tell of a failed save."""
    events = peers.on_first(lambda: list(trainer.folder.events.rows()))
    if failed := [event for event in events if event["event"] == "save_failed"]:
        raise UserError(
            f"Step {failed[0]['step']} was not saved: {failed[0]['problem']}. "
            "Make room for run_dir or move it; if the codec failed, set checkpoint.codec=lossless."
        )
    return events


def _require_restored(is_right: bool, copy: str) -> None:
    require(
        is_right,
        f"The {copy} copy restores to other values than were saved. Do not train here: try another "
        "storage for run_dir, and report this with the output of --json.",
    )


def _peak_memory() -> int:
    if jax.default_backend() == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices())


def _checksums(state: State) -> list[int]:
    return np.asarray(_weighted_sums(jax.tree.leaves(state))).tolist()


@jax.jit
def _weighted_sums(arrays: list[jax.Array]) -> jax.Array:
    """A checksum of each array's bits. Entries are weighted by position, so that swapped shards show too."""
    sums = []
    for array in arrays:
        bits = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32)
        for axis in range(bits.ndim):
            bits *= 2 * jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) + 1
        sums.append(bits.sum())
    return jnp.stack(sums)
