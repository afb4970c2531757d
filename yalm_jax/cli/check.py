import json
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from yalm_jax.cli.model_options import Plugins
from yalm_jax.cli.train import ConfigSource, Coordinator, Overrides, PeerTimeout, Processes, ProcessId, TpuPod
from yalm_jax.console import messages, printable, results
from yalm_jax.registry import import_plugins

if TYPE_CHECKING:
    from yalm_jax.check.runner import Result


def check(
    config: ConfigSource,
    overrides: Overrides = None,
    plugins: Plugins = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object at the end.")] = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    tpu_pod: TpuPod = False,
    peer_timeout: PeerTimeout = 100,
) -> None:
    """Tell whether a run will work on this cluster. Launch it as you would train. It exits with 1 if not."""
    import jax

    from yalm_jax.check.runner import Checker
    from yalm_jax.config.parse import load_config
    from yalm_jax.parallel import peers
    from yalm_jax.parallel.cluster import Flags
    from yalm_jax.train.launch import join_job

    loaded = load_config(config, overrides or [])
    logging.getLogger("yalm_jax").setLevel(logging.WARNING)
    join_job(loaded, Flags(coordinator, processes, process_id, tpu_pod, peer_timeout))
    with peers.together():
        import_plugins(plugins)
    console, is_first = messages if as_json else results, jax.process_index() == 0

    def show(result: "Result") -> None:
        console.print(
            f"{'ok' if result['ok'] else 'FAILED':<7}{result['name']}: {printable(result['detail'])}"
        )

    def show_speed(speed: str) -> None:
        if is_first:
            console.print(f"{'...':<7}steps: {speed}. A preemption and its save follow.")

    def conclude(checks: list["Result"]) -> None:
        if not is_first:
            return
        failed = [one["name"] for one in checks if not one["ok"]]
        console.print(f"Failed: {', '.join(failed)}." if failed else "Every check passed.")
        if as_json:
            print(json.dumps({"ok": not failed, "checks": checks}), flush=True)

    if not Checker(loaded, show, show_speed, conclude).run():
        raise typer.Exit(1)
