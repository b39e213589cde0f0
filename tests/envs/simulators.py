"""Envs for workers, each of which would take seconds to import a test module."""

import os

from tests.toy_envs import Counter, Stamped


class Fails(Counter):
    def __init__(self, how):
        super().__init__()
        self.how, self.steps = how, 0

    def step(self, action):
        self.steps += 1
        if self.steps == 40:
            os._exit(7) if self.how == "dies" else {}["a key"]
        return super().step(action)


class Licensed(Stamped):
    holder = None

    def __init__(self):
        if Licensed.holder is not None:
            raise RuntimeError("The licence is in use.")
        Licensed.holder = self

    def close(self):
        Licensed.holder = None


class ConnectsAtReset(Stamped):
    def reset(self, **options):
        if Licensed.holder not in (None, self):
            raise RuntimeError("The licence is in use.")
        Licensed.holder = self
        return super().reset(**options)

    close = Licensed.close
