"""Rejax's DQN on a CartPole workload. It runs in `.venv-rejax`, which has none of our packages.

Usage: python rejax_dqn.py WORKLOAD_AS_JSON
Prints the env steps a second, and the seconds of compiling.
"""

import json
import os
import sys
import time
from typing import Any

if hasattr(os, "sched_setaffinity"):  # XLA has no setting for its number of threads.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax
import rejax

_TIMES_THE_STEPS = 10  # Else it would be over in a blink.


def measure(work: dict[str, Any]) -> tuple[float, float]:
    """It makes one step between updates, so it takes a round's steps in envs side by side."""
    envs, steps = work["env_steps_per_collect"], _TIMES_THE_STEPS * work["timed_env_steps"]
    dqn = rejax.DQN.create(
        env=work["env"],
        agent_kwargs={"activation": "relu"},
        num_envs=envs,
        num_epochs=work["updates_per_collect"],
        batch_size=work["batch_size"],
        buffer_size=work["buffer_size"],
        fill_buffer=work["warmup_env_steps"],
        target_update_freq=work["env_steps_per_refresh"],
        learning_rate=work["step_size"],
        max_grad_norm=work["max_gradient_norm"],
        eps_start=work["epsilon"],
        eps_end=work["epsilon"],
        ddqn=False,
    )
    dqn = dqn.replace(agent=dqn.agent.clone(hidden_layer_sizes=tuple(work["hidden_sizes"])))

    def rounds(state: Any) -> Any:
        return jax.lax.fori_loop(0, steps // envs, lambda _, now: dqn.train_iteration(now), state)

    state, start = dqn.init_state(jax.random.PRNGKey(0)), time.perf_counter()
    train = jax.jit(rounds).lower(state).compile()
    compiling = time.perf_counter() - start
    state, start = jax.block_until_ready(train(state)), time.perf_counter()
    jax.block_until_ready(train(state))
    return steps // envs * envs / (time.perf_counter() - start), compiling


if __name__ == "__main__":
    print(*measure(json.loads(sys.argv[1])))
