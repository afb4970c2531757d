from typing import Annotated

import typer

from yalm_jax.console import results


def cooldown(
    run: Annotated[str, typer.Argument(help="A run folder. It stays as it is, and may still be training.")],
    steps: Annotated[int, typer.Option(min=1, help="The steps over which the rate falls.")],
    out: Annotated[str, typer.Option(help="The new run folder.")],
    step: Annotated[int | None, typer.Option(help="A saved step.  [default: the newest]")] = None,
) -> None:
    """Fork a run so that its rate falls from a step's to its floor. Then `yalm train` runs the fork."""
    from yalm_jax import storage
    from yalm_jax.run.cooldown import fork_cooldown
    from yalm_jax.run.folder import CONFIG

    folder = fork_cooldown(run, step, steps, out)
    config, rollback_log = folder.read_config(), folder.read_rollback_log()
    rate, where = rollback_log.peak_rate(config), f"{folder.address}/{CONFIG}"
    assert rate
    results.print(
        f"The rate falls from {rate:.4g} at step {rollback_log.target} to "
        f"{rate * config.optimizer.final_lr_fraction:.4g} at step {config.steps}."
    )
    is_local = storage.is_local(where)
    results.print(f"Run it with: yalm train {where}" if is_local else f"Download {where}, and train it.")
