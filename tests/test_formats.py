"""Files of each format version, which every later release must open. Never rewrite them."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer

import lightning_rl
from lightning_rl import DQN, EpsilonDecay, NeuralTD, OnlineDataModule, TargetUpdate
from lightning_rl.cli import main
from lightning_rl.networks import MLP
from tests.helpers import ROOT
from tests.jobs import Job

FORMATS = ROOT / "tests/formats"
OF_FORMAT_2 = json.loads((FORMATS / "2/expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:Evaluation stopped an episode")


@pytest.fixture
def format_1(tmp_path):
    shutil.copytree(FORMATS / "1", tmp_path, dirs_exist_ok=True)


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    shutil.copytree(FORMATS / "2", tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)


def resume(flags, capsys, *, ranks=1):
    if ranks > 1:
        return Job(ranks, "fit", *flags).output()
    main(["fit", *flags])
    return capsys.readouterr().out


@pytest.mark.usefixtures("format_1")
class TestFormat1:
    def test_checkpoints_give_their_outputs(self):
        expected = json.loads(Path("outputs.json").read_text())
        q = DQN.load_from_checkpoint("dqn/best.ckpt")(torch.tensor([[0.1, -0.2, 0.05, 0.3]]))
        assert q[0].tolist() == pytest.approx(expected["dqn"], rel=1e-5)
        value = NeuralTD.load_from_checkpoint("td/best.ckpt").value([0.6, 0.3, 0.5])
        assert value == pytest.approx(expected["td"], rel=1e-5)

    def test_runs_resume_with_their_replay(self):
        main(["fit", "--ckpt_path=dqn/last.ckpt", "--data.total_env_steps=128"])
        (side_file,) = Path("dqn").glob("state-*/rank0.pt")
        assert torch.load(side_file)["data"]["replay"]["storage"]["steps_written"] == 128
        main(["fit", "--ckpt_path=td/last.ckpt", "--data.total_env_steps=600"])
        assert NeuralTD.load_from_checkpoint("td/last.ckpt").steps_taken == 600

    @pytest.mark.parametrize("run", ["frames", "whole_stacks", "masks", "priorities", "two_ranks"])
    def test_a_run_resumes_to_the_weights_that_its_own_release_reached(self, run, capsys):
        expected = json.loads(Path("resumed.json").read_text())[run]
        flags = [f"--ckpt_path={run}/last.ckpt", "--trainer.max_steps=-1"]
        flags.append(f"--data.total_env_steps={expected['total_env_steps']}")
        assert "cannot be restored" not in resume(flags, capsys, ranks=1 + (run == "two_ranks"))
        assert torch.load(f"{run}/last.ckpt")["global_step"] == expected["updates"]
        network = DQN.load_from_checkpoint(f"{run}/last.ckpt").network
        weights = torch.cat([weight.flatten() for weight in network.state_dict().values()])
        sums = [part.sum().item() for part in weights.chunk(6)]
        assert sums == pytest.approx(expected["weight_sums"], abs=1e-5)

    def test_a_study_reports_its_finished_trials(self):
        main(["study", "study.yaml", "--out=study"])
        assert Path("study/results.csv").read_text() == Path("results.csv").read_text()
        assert not list(Path("study").rglob("*.ckpt"))


@torch.no_grad()
def assert_outputs(run, file, stage):
    saved = OF_FORMAT_2[run]
    model = getattr(lightning_rl, saved["module"]).load_from_checkpoint(f"{run}/{file}").eval()
    found, memory = [], None
    for observation in saved["observations"]:
        encoded = torch.from_numpy(model.encode(observation))
        if run == "memory":
            before = None if memory is None else torch.tensor(memory)[None]
            found.append(model.network(encoded, before)[0][0])
            _, memory = model.act_with_memory(observation, memory)
        else:
            found.append(model(encoded)[0])
    expected = torch.tensor(saved[stage].get("q") or saved[stage]["values"])
    torch.testing.assert_close(torch.stack(found), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("format_2")
class TestFormat2:
    @pytest.mark.parametrize("run", OF_FORMAT_2)
    def test_checkpoints_give_their_outputs(self, run):
        assert_outputs(run, "best.ckpt", "best")
        assert_outputs(run, "last.ckpt", "last")

    @pytest.mark.parametrize(
        "run", [r for r, saved in OF_FORMAT_2.items() if saved["resumed"]["flags"]]
    )
    def test_a_command_resumes_to_the_values_that_its_own_release_reached(self, run, capsys):
        expected = OF_FORMAT_2[run]["resumed"]
        output = resume(expected["flags"], capsys, ranks=1 + (run == "per_rank"))
        assert "not exact" not in output
        assert not re.search(r"data\.(?!total_)\w+ is .*but the saved run", output)
        assert torch.load(f"{run}/last.ckpt")["global_step"] == expected["updates"]
        assert_outputs(run, "last.ckpt", "resumed")

    @pytest.mark.parametrize("run", ["readme", "own_buffer"])
    def test_a_program_resumes_under_the_defaults_that_it_began_with(self, run):
        if run == "readme":
            data = OnlineDataModule("CartPole-v1", total_env_steps=1200, counts="total")
            model = DQN((4,), 2, optimizer=partial(torch.optim.SGD, lr=0.01))
            decay = EpsilonDecay(end=0.05, env_steps=1100)
        else:
            buffer = ReplayBuffer(storage=LazyTensorStorage(100))
            counts = {"warmup_env_steps": 40, "batch_size": 8, "val_episodes": 2}
            data = OnlineDataModule(
                "CartPole-v1", total_env_steps=200, replay_buffer=buffer, **counts
            )
            model = DQN((4,), 2, network=partial(MLP, hidden_sizes=(8,)))
            decay = EpsilonDecay(end=0.05, env_steps=150)
        trainer = L.Trainer(callbacks=[TargetUpdate(5), decay], logger=False, accelerator="cpu")
        trainer.fit(model, data, ckpt_path=f"{run}/last.ckpt")
        assert trainer.global_step == OF_FORMAT_2[run]["resumed"]["updates"]
        assert_outputs(run, "last.ckpt", "resumed")

    def test_a_study_reports_its_finished_trials(self):
        main(["study", "study.yaml", "--out=study"])
        assert Path("study/results.csv").read_text() == Path("results.csv").read_text()
        assert not list(Path("study").rglob("*.ckpt"))
