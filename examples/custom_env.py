"""An env of your own, with a Dict observation and action masks."""

import gymnasium as gym
import lightning as L
import numpy as np
from gymnasium import spaces

from lightning_rl import DQN, OnlineDataModule


class Lift(gym.Env):
    """Bring a lift to the floor that called it. Actions -1, 0 and 1 go down, wait and go up."""

    observation_space = spaces.Dict({"floor": spaces.Discrete(5), "call": spaces.Discrete(5)})
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.floor, self.call = self.np_random.choice(5, size=2, replace=False)
        return self.observe()

    def step(self, action):
        self.floor += action
        observation, info = self.observe()
        return observation, -1.0, self.floor == self.call, False, info

    def observe(self):
        legal = np.array([self.floor > 0, True, self.floor < 4])
        return {"floor": self.floor, "call": self.call}, {"action_mask": legal}


def main():
    L.seed_everything(0)
    wrappers = [lambda env: gym.wrappers.TimeLimit(env, 20)]
    data = OnlineDataModule(Lift, wrappers=wrappers, total_env_steps=1_500)
    model = DQN(data.observation_shape, data.num_actions)
    L.Trainer().fit(model, data)

    action = model.act({"floor": 4, "call": 1}, action_mask=[True, True, False])
    print(f"On floor 4 and called to floor 1, the lift takes action {action}.")
    return model


if __name__ == "__main__":
    main()
