from yalm_jax.train.monitor.dashboards import require_wandb  # noqa: F401  # MOVED
