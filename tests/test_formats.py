"""Files of each format version, which every later release must open. Never rewrite them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from lightning_rl import DQN, NeuralTD
from lightning_rl.cli import main
from tests.helpers import ROOT, run_python


@pytest.fixture(
    autouse=True, params=sorted((ROOT / "tests/formats").iterdir()), ids=lambda p: p.name
)
def saved(request, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_checkpoints_give_their_outputs():
    expected = json.loads(Path("outputs.json").read_text())
    q = DQN.load_from_checkpoint("dqn/best.ckpt")(torch.tensor([[0.1, -0.2, 0.05, 0.3]]))
    assert q[0].tolist() == pytest.approx(expected["dqn"], rel=1e-5)
    value = NeuralTD.load_from_checkpoint("td/best.ckpt").value([0.6, 0.3, 0.5])
    assert value == pytest.approx(expected["td"], rel=1e-5)


def test_runs_resume_with_their_replay():
    main(["fit", "--ckpt_path=dqn/last.ckpt", "--data.total_env_steps=128"])
    (side_file,) = Path("dqn").glob("state-*/rank0.pt")
    assert torch.load(side_file)["data"]["replay"]["storage"]["steps_written"] == 128
    main(["fit", "--ckpt_path=td/last.ckpt", "--data.total_env_steps=600"])
    assert NeuralTD.load_from_checkpoint("td/last.ckpt").steps_taken == 600


@pytest.mark.filterwarnings("ignore:Evaluation stopped an episode")
@pytest.mark.parametrize("run", ["frames", "whole_stacks", "masks", "priorities", "two_ranks"])
def test_a_run_resumes_to_the_weights_that_its_own_release_reached(run, capsys):
    expected = json.loads(Path("resumed.json").read_text())[run]
    command = ["fit", f"--ckpt_path={run}/last.ckpt", "--trainer.max_steps=-1"]
    command.append(f"--data.total_env_steps={expected['total_env_steps']}")
    if run == "two_ranks":
        output = run_python("-m", "lightning_rl", *command).stdout
    else:
        main(command)
        output = capsys.readouterr().out
    assert "cannot be restored" not in output
    assert torch.load(f"{run}/last.ckpt")["global_step"] == expected["updates"]
    network = DQN.load_from_checkpoint(f"{run}/last.ckpt").network
    weights = torch.cat([weight.flatten() for weight in network.state_dict().values()])
    sums = [part.sum().item() for part in weights.chunk(6)]
    assert sums == pytest.approx(expected["weight_sums"], abs=1e-5)


def test_a_study_reports_its_finished_trials():
    main(["study", "study.yaml", "--out=study"])
    assert Path("study/results.csv").read_text() == Path("results.csv").read_text()
    assert not list(Path("study").rglob("*.ckpt"))
