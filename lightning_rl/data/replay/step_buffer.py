"""The default storage, behind TorchRL's buffer and writer."""

from typing import Any

from lightning_rl._torchrl.interfaces import buffer_around
from lightning_rl._utils.seams import State
from lightning_rl.data.replay.storage import StepStorage
from lightning_rl.steps import Steps


class StepBuffer:
    """The `Storage` whose buffer samples `steps` in place. `options` are the buffer's."""

    def __init__(self, steps: StepStorage, sampler: Any = None, **options: Any) -> None:
        self.steps, self.buffer = steps, buffer_around(steps, sampler, **options)

    def add(self, steps: Steps) -> None:
        self.buffer.sampler.extend(self.buffer.writer.extend(steps))

    def state_dict(self) -> State:
        return {"storage": self.steps.state_dict()}

    def load_state_dict(self, state: State) -> bool:
        saved = state["storage"]["layout"]
        if saved["max_size"] != self.steps.max_size:
            return False
        self.steps.restack(saved["frame_stack"])
        self.steps.load_state_dict(state["storage"])
        return True

    def take_share(self, state: State, share: int, shares: int) -> None:
        saved = StepStorage.reader(state["storage"])
        rows = saved.stored_rows
        mine = rows[len(rows) * share // shares : len(rows) * (share + 1) // shares]
        for steps in saved.steps(mine, lanes=self.steps.num_envs):
            self.add(steps)
        self.steps.interrupt()
