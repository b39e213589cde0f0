import pytest

from examples.maintenance import MAINTENANCE
from lightning_rl.cli import main

BRIEF = ["fit", "--config=offline/cql", "--data.estimate_updates=16", "--seed_everything=0"]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with the example's log, and a short run on it."""
    folder = tmp_path_factory.mktemp("maintenance")
    MAINTENANCE.write(folder / "log.csv", episodes=1000)
    counts = ["--data.total_updates=1000", "--trainer.val_check_interval=1.0"]
    counts += ["--penalty_decay.end_factor=0.4", "--model.cql_alpha=0.5"]
    main([*BRIEF, *counts, f"--data.source={folder}/log.csv", f"--run_folder={folder}/run"])
    return folder
