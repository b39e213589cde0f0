"""Envs stepped in processes of their own, which Gymnasium's `AsyncVectorEnv` starts and serves."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from multiprocessing import forkserver
from multiprocessing.connection import wait
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv

from lightning_rl._utils.seeds import seed_global_generators
from lightning_rl.envs.vector import Envs, Outcome
from lightning_rl.errors import LightningRLError
from lightning_rl.steps import joined
from lightning_rl.types import Array

_SECONDS_TO_CLOSE = 2.0


class WorkerEnvs(Envs):
    """Each worker runs the loop that one process would, on its share, so the steps are the same."""

    can_rest = True

    def __init__(self, make: Callable[[int], Envs], num_envs: int, workers: int) -> None:
        self.num_envs = num_envs
        shares = [
            range(num_envs * n // workers, num_envs * (n + 1) // workers) for n in range(workers)
        ]
        self._shapes = [(len(share),) for share in shares]
        hosts: list[Any] = [partial(_Host, make, share, dict(os.environ)) for share in shares]
        self._pool: Any = AsyncVectorEnv(hosts, shared_memory=False, context=_start_method())
        try:
            self.spaces, self.frame_stack, self.left_out = self._ask("open")[0]
        except BaseException:
            self.close()
            raise

    def _reset(self, seeds: Mapping[int, int]) -> None:
        self._ask("restart", dict(seeds))

    def step(self, actions: Array) -> Outcome:
        columns = zip(
            Outcome._fields,
            zip(*self._ask("advance", actions, self.resting), strict=True),
            strict=True,
        )
        return Outcome._make(joined(name, parts, self._shapes) for name, parts in columns)

    def lift_time_limit(self) -> None:
        self._ask("lift_time_limit")

    def branch(self, seeds: Sequence[int]) -> None:
        self._ask("branch", list(seeds))

    def _ask(self, *request: Any) -> list[Any]:
        try:
            replies = self._pool.call("serve", *request)
        except (EOFError, ConnectionError):
            raise self._death() from None
        if failure := next((reply for reply in replies if isinstance(reply, Exception)), None):
            raise failure
        results, observations, masks = zip(*replies, strict=True)
        self.observation = np.concatenate(observations)
        self.action_mask = joined("next_action_mask", masks, self._shapes)
        return list(results)

    def _death(self) -> LightningRLError:
        wait([worker.sentinel for worker in self._pool.processes], _SECONDS_TO_CLOSE)
        codes = [worker.join(0.1) or worker.exitcode for worker in self._pool.processes]
        index = next((index for index, code in enumerate(codes) if code is not None), 0)
        return LightningRLError(
            f"Env worker {index} died with exit code {codes[index]}; its own error, if it gave "
            "one, is above. Fix the cause and resume."
        )

    def _close(self) -> None:
        if self._pool.closed:
            return
        # Not the pool's own `close`, which waits for ever on a worker that hangs or is dead.
        self._pool.closed = True
        for pipe in self._pool.parent_pipes:
            with contextlib.suppress(OSError, AttributeError):
                pipe.send(("close", None))
        for worker, pipe in zip(self._pool.processes, self._pool.parent_pipes, strict=True):
            worker.join(_SECONDS_TO_CLOSE)
            worker.kill()
            worker.join()
            with contextlib.suppress(AttributeError):
                pipe.close()


def _start_method() -> str:
    """Workers are forked from a server that has imported the libraries, which takes seconds."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return "spawn"
    forkserver.set_forkserver_preload(["lightning_rl.envs.source"])
    was_safe = "PYTHONSAFEPATH" in os.environ
    os.environ.setdefault("PYTHONSAFEPATH", "1")  # Else it would look in the working folder first.
    try:
        forkserver.ensure_running()
    finally:
        if not was_safe:
            del os.environ["PYTHONSAFEPATH"]
    return "forkserver"


class _Host(gym.Env[Any, Any]):
    """What the pool takes for one env. It builds the real ones on request, so only in a worker."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(
        self, make: Callable[[int], Envs], share: range, variables: dict[str, str]
    ) -> None:
        self._make, self._share, self._is_seeded = make, share, False
        self._variables = variables
        self._envs: Any = None

    def serve(self, method: str, *arguments: Any) -> Any:
        try:
            result = getattr(self, method)(*arguments)
        except Exception as error:
            return _sendable(error)
        return result, self._envs.observation, self._envs.action_mask

    def open(self) -> Any:
        live_as_a_worker()
        os.environ.clear()  # The server's are as old as the server.
        os.environ.update(self._variables)
        torch.set_num_threads(1)
        multiprocessing.current_process().daemon = False  # Its env may start processes too.
        self._envs = self._make(len(self._share))
        return self._envs.spaces, self._envs.frame_stack, self._envs.left_out

    def restart(self, seeds: Mapping[int, int]) -> None:
        if mine := {self._share.index(i): seed for i, seed in seeds.items() if i in self._share}:
            if not self._is_seeded:  # Else all forks would draw the same global noise.
                seed_global_generators(next(iter(mine.values())))
            self._is_seeded = True
            self._envs.reset(mine)

    def advance(self, actions: Array, resting: Collection[int]) -> Outcome:
        self._envs.resting = {self._share.index(env) for env in resting if env in self._share}
        return self._envs.step(actions[self._share])

    def branch(self, seeds: Sequence[int]) -> None:
        self._envs.branch([seeds[index] for index in self._share])

    def lift_time_limit(self) -> None:
        self._envs.lift_time_limit()

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()


def _sendable(error: Exception) -> Exception:
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    if not isinstance(error, LightningRLError):
        error.add_note(f"In an env worker:\n{trace}")
    return error


def live_as_a_worker() -> None:
    """Outlast Ctrl-C and a requeue, which reach the whole job before it saves; not the parent."""
    if (parent := multiprocessing.parent_process()) is not None:
        for name in ("SIGINT", "SIGUSR1"):
            signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()


def _exit_after(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os._exit(1)
