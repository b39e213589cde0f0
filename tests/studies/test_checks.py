"""A large study is checked in a few parses, which still find a mistake in any point."""

from pathlib import Path

import pytest
import yaml

from lightning_rl.cli.trainer_cli import parse_fit_arguments
from lightning_rl.errors import ConfigurationError
from lightning_rl.studies.plan import read_study
from lightning_rl.studies.runner import check_points

LARGE = {
    "model.gamma": [n / 100 for n in range(50)],
    "data.n_step": list(range(1, 11)),
}


def checked(grid, parse=parse_fit_arguments):
    file = {"config": "dqn/cartpole", "grid": grid, "measure": {"score": "val/return"}}
    Path("study.yaml").write_text(yaml.safe_dump(file, sort_keys=False))
    return [str(point) for point in check_points(read_study("study.yaml"), parse)]


def test_a_thousand_points_take_two_parses():
    def parse(argument_lists):
        lengths.extend(map(len, argument_lists))
        return parse_fit_arguments(argument_lists)

    lengths = []
    on_cpu = checked(LARGE | {"trainer.accelerator": ["cpu", "auto"]}, parse)
    assert len(lengths) == 2
    assert max(lengths) < 10
    assert len(on_cpu) == 500
    assert all(point.endswith("accelerator=cpu") for point in on_cpu)


def test_a_typo_in_one_value_names_its_point():
    with pytest.raises(ConfigurationError, match=r"point model.gamma=0.0, .*target_rule=dubble"):
        checked(LARGE | {"model.target_rule": ["double", "dubble"]})


def test_a_setting_that_only_one_class_lacks_is_found():
    optimizers = ["torch.optim.SGD", "torch.optim.Adam", "torch.optim.RMSprop"]
    with pytest.raises(ConfigurationError, match=r"momentum.*optimizer=torch\.optim\.Adam"):
        checked({"model.optimizer": optimizers, "model.optimizer.momentum": [0.9]})
