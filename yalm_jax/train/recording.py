"""Says what a launch is about to do, and writes that into the run's folder."""

import dataclasses
import logging
from typing import Any

from yalm_jax.config.parse import show_value
from yalm_jax.data.stream import conversations_of
from yalm_jax.parallel import peers
from yalm_jax.run.phases import Phases
from yalm_jax.run.resolve import HARMLESS_KEYS, Changes, differences
from yalm_jax.train.data_plan import DataPlan
from yalm_jax.train.setup import Setup
from yalm_jax.train.state import RunState

log = logging.getLogger(__name__)


def record_launch(setup: Setup, plan: DataPlan, state: RunState) -> None:
    """Announces the launch, and records it. A crash may follow any write."""
    folder, phases, step = setup.folder, plan.phases, state.progress.step
    changed = setup.changed | _replaced_sources(setup)
    has_new_settings = bool(changed.keys() - HARMLESS_KEYS)
    if step:  # the last launch may have changed these, and then never trained
        changed |= differences(phases.at(step).config, phases.settings[-1].config)
    for key, (old, new) in changed.items():
        if key not in HARMLESS_KEYS:
            log.info("%s was %s, and is now %s.", key, show_value(old), show_value(new))
    _announce_data(setup, plan, step)
    _warn_of_moved_skips(setup, phases, state.progress.position)
    of_rate = _announce_rate(phases, step, setup.rollback_log.lr_factor)

    with setup.watchdog.watching("Recording the launch"), peers.together():
        # Before the config, since a repeated launch finds what has changed by that.
        _record_rollback_log(setup, step, has_new_settings)
        if folder.is_writer and folder.metrics.path.exists():
            folder.metrics.cut_after(step)  # before the phases, which would misdescribe later rows
        # Before the config, which is all that an earlier release's run has to work its phases out from.
        folder.record_phases(phases)
        folder.record_setup(setup.config, setup.tokenizer)
        if state.kind == "seed":
            setup.record_event("start", step)
        else:
            setup.record_event("resume", step, kind=state.kind, changed=changed, **of_rate)
        folder.publish()
    if (factor := setup.rollback_log.lr_factor) != 1:
        log.info("After rollbacks, the learning rate is %.3g times the configured one.", factor)


def _replaced_sources(setup: Setup) -> Changes:
    """The sources that have their old name and other text."""
    last = {source["name"]: key for key, source in setup.phases.sources.items()}
    return {
        f"data.fingerprint/{source.name}": (last[source.name], key)
        for source, key in zip(setup.corpus.sources, setup.corpus.fingerprints, strict=True)
        if last.get(source.name, key) != key
    }


def _record_rollback_log(setup: Setup, step: int, has_new_settings: bool) -> None:
    rollback_log = setup.rollback_log
    before = dataclasses.replace(rollback_log)
    if has_new_settings:
        # The step at which the settings change is the first to go back to, as a fork's first step is.
        rollback_log.target, rollback_log.trial = step, None
    rollback_log.skipped_steps = []  # from now on, those numbers mean other data
    if rollback_log != before:
        setup.folder.record_rollback_log(rollback_log)


def _announce_rate(phases: Phases, step: int, factor: float) -> dict[str, Any]:
    """Logs what a change does to the rate, and returns that for the launch's event."""
    then, now = phases.at(step), phases.settings[-1]
    if now.rate(step + 1) == then.rate(step + 1):
        return {}
    old, new = factor * then.rate(step), factor * now.scheduled(step + 1)
    if now.warm_from is not None and now.warm_after == step:
        steps = now.config.optimizer.warmup
        log.info(
            "The rate was %.4g, and the schedule now gives %.4g. It rises over %d steps.", old, new, steps
        )
    elif now.scheduled(step) < 0.9 * then.rate(step):
        log.warning(
            "The rate was %.4g, and drops at once to %.4g. `yalm cooldown` lowers it gradually.", old, new
        )
    return {"lr": [old, new]}


def _announce_data(setup: Setup, plan: DataPlan, step: int) -> None:
    phases, steps = plan.phases, setup.config.steps
    # Of the phases that follow one step, all but the last lie in a skip.
    ahead = {one.step: one for one in phases.data if max(1, step) <= one.step < steps}
    for phase in ahead.values():
        total = sum(weight for _, weight in phase.weights)
        shares = (
            f"{phases.sources[key]['name']} {100 * weight / total:.4g}%" for key, weight in phase.weights
        )
        log.info("After step %d, the data is %s.", phase.step, ", ".join(shares))
    log.info("The run ends at step %s, after %s tokens.", f"{steps:,}", f"{phases.tokens_until(steps):,}")
    for source, epochs in zip(setup.corpus.sources, plan.stream.epochs(plan.end), strict=True):
        tokens = f"{source.store.summaries['train'].tokens:,}"
        log.info("Data: %s has %s training tokens. The run makes %.3g epoch(s).", source.name, tokens, epochs)
        if conversations := conversations_of(source.store.split("train")):
            conversations.report_packing(setup.config.seq_len)


def _warn_of_moved_skips(setup: Setup, planned: Phases, position: int) -> None:
    for start, stop in setup.rollback_log.skips:
        before = [one for one in setup.phases.data if one.position < stop]
        now = [one for one in planned.data if one.position < stop]
        if start >= position and before and before != now:
            log.warning(
                "The data has changed, so the skip of positions %d to %d covers other text.", start, stop
            )
