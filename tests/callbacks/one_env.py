from functools import partial

from lightning_rl import OnlineDataModule

one_env = partial(
    OnlineDataModule,
    num_envs=1,
    env_steps_per_collect=8,
    updates_per_collect=1,
    n_step=3,
    warmup_hold=1,
    cut_at_exploration=False,
)
"""An update for each eight steps, so that a test can tell which update a step belongs to."""
