"""Run by `test_launchers.py` on two ranks. Each rank writes what it saw to `rank<N>.pt`."""

import sys
from functools import partial

import torch

from lightning_rl import EpsilonDecay, NeuralTD, ProcessDataModule
from lightning_rl.envs import Ring
from tests.helpers import AfterUpdate, fit, lean_data, lean_dqn, make_trainer
from tests.toy_envs import Counter


def new_dqn():
    torch.manual_seed(0)
    return lean_dqn((4,), 2, optimizer=partial(torch.optim.SGD, lr=0.1))


def new_td():
    torch.manual_seed(0)
    return NeuralTD((3,), width=8)


def cartpole(ddp):
    data = lean_data(
        "CartPole-v1",
        total_env_steps=400,
        num_envs=2,
        warmup_env_steps=40,
        seed=0,
        val_episodes=3,
        counts="per_rank",
    )
    watch = AfterUpdate(
        lambda _, model, batch: (list(batch), model.network.layers[0].weight.clone())
    )
    model = fit(
        data,
        EpsilonDecay(1, 0, env_steps=800),
        watch,
        model=new_dqn(),
        val_check_interval=1.0,
        **ddp,
    )
    return {
        "trajectories": data.replay_buffer[:20].observation.view(10, 2, 4).transpose(0, 1),
        "first_update": watch.seen[0],
        "weights": model.state_dict(),
        "clocks": [data.env_steps, model.trainer.global_step, model.epsilon],
        "val/return": model.trainer.callback_metrics["val/return"],
    }


def uneven_episodes(ddp):
    ending = None if torch.distributed.get_rank() else "terminated"
    model = fit(lean_data(partial(Counter, ending=ending), total_env_steps=100), **ddp)
    return model.trainer.callback_metrics["train/return"]


def neural_td(ddp):
    model, watch = new_td(), AfterUpdate(lambda _, __, batch: list(batch))
    data = ProcessDataModule(Ring(), total_env_steps=40, batch_size=5, seed=0)
    make_trainer(watch, **ddp).fit(model, data)
    return {"batches": watch.seen, "weights": model.state_dict()}


if __name__ == "__main__":
    nodes = int(sys.argv[1])
    ddp = {"strategy": "ddp", "devices": 2 // nodes, "num_nodes": nodes}
    seen = {"cartpole": cartpole(ddp), "uneven": uneven_episodes(ddp), "td": neural_td(ddp)}
    torch.save(seen, f"rank{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
