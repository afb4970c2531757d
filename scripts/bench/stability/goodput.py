"""Measures goodput: `yalm train` is killed at even intervals, and launched again at once.

The compilation cache starts empty. Further arguments are the config and its settings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

from yalm_jax.report.goodput import account, goodput
from yalm_jax.run.folder import RunFolder

RARE_FAILURE_SECONDS = 3 * 3600


def run_with_kills(command: list[str], environment: dict[str, str], seconds: float, interval: float) -> int:
    """Returns the number of kills. The first comes after half an interval, and SIGTERM ends the run."""
    start, kills = time.monotonic(), 0
    while True:
        ending = min(seconds, (kills + 0.5) * interval)
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
            time.sleep(max(0, start + ending - time.monotonic()))
            if process.poll() is not None:
                sys.exit(f"The run ended by itself, with status {process.returncode}: {' '.join(command)}")
            if ending == seconds:
                process.terminate()
                return kills
            process.kill()
        kills += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kill-every", type=float, default=10, metavar="MINUTES")
    parser.add_argument("config", nargs="+")
    arguments = parser.parse_args()
    if arguments.kill_every > arguments.minutes:
        parser.error("--kill-every must not exceed --minutes")
    with tempfile.TemporaryDirectory(prefix="yalm-goodput-") as home:
        command = [sys.executable, "-m", "yalm_jax", "train", *arguments.config, f"run_dir={home}/run"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{home}/cache"}
        kills = run_with_kills(command, environment, 60 * arguments.minutes, 60 * arguments.kill_every)
        events = list(RunFolder(f"{home}/run").events.rows())
    seconds = account(events)
    first_startup = events[0]["seconds"]["startup"]
    failure = (seconds["kills"] + seconds["startup"] - first_startup) / kills
    between_failures = goodput(seconds | {"kills": 0, "startup": 0}) or 0
    result = {
        "steps": events[-1]["step"],
        "kills": kills,
        "seconds": {part: round(spent, 1) for part, spent in seconds.items()},
        "goodput": goodput(seconds),
        "seconds of the first start-up": first_startup,
        "seconds a failure": failure,
        "goodput at one failure in three hours": between_failures * (1 - failure / RARE_FAILURE_SECONDS),
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
