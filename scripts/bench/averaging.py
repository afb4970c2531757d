"""Compares averages of a run's last compressed steps with a real cooldown over the same steps.

python -m scripts.bench.averaging CORPUS
"""

import argparse
import logging
from pathlib import Path

import yalm_jax
from scripts.bench.optimizers import FIRST_RATES, SMALL, WIDTHS, prepare_texts
from scripts.bench.tables import print_table
from yalm_jax.convert.average import DECAYS, average_steps
from yalm_jax.run.cooldown import fork_cooldown

FIRST, LAST, EVERY = 800, 1000, 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of JSON Lines files")
    parser.add_argument("--work", type=Path, default=Path("runs/optimizers"))
    arguments = parser.parse_args()
    logging.getLogger("yalm_jax").setLevel(logging.ERROR)
    (work := arguments.work.absolute()).mkdir(parents=True, exist_ok=True)
    prepare_texts(arguments.corpus, work)

    run, store = str(work / "level"), str(work / "prose")
    settings = [*WIDTHS[64], f"run_dir={run}", f"data.path={store}", f"steps={LAST}"]
    settings += [f"optimizer.lr={FIRST_RATES[64]['lamb']}", "optimizer.final_lr_fraction=1"]
    settings += [f"checkpoint.exact_every={FIRST}", "checkpoint.probe_tokens=8192"]
    yalm_jax.fit(SMALL, *settings, f"stop_at={FIRST}", f"checkpoint.every={FIRST // 4}")
    yalm_jax.fit(SMALL, *settings, f"checkpoint.every={EVERY}")
    models = {"The newest step, at the full rate": run}
    for decay in (None, *DECAYS):
        models[f"Average, {decay or 'uniform'}"] = out = str(work / f"average-{decay}")
        average_steps(run, f"{FIRST}:{LAST}", out, decay)
    models["A cooldown to zero"] = cooled = fork_cooldown(
        run, FIRST, LAST - FIRST, str(work / "cooled")
    ).address
    yalm_jax.fit(f"{cooled}/config.yaml", "optimizer.final_lr_fraction=0", f"checkpoint.every={LAST}")

    losses = {name: next(yalm_jax.evaluate(model, store)).loss for name, model in models.items()}
    level, *_, cooled_loss = losses.values()
    rows = [
        [name, f"{loss:.4f}", f"{(level - loss) / (level - cooled_loss):.0%}"]
        for name, loss in losses.items()
    ]
    print_table(["Model", "Held-out loss", "Share of the cooldown's gain"], rows)


if __name__ == "__main__":
    main()
