import pytest

from examples.maintenance import MAINTENANCE
from lightning_rl.cli import main

BRIEF = ["fit", "--config=offline/cql", "--data.estimate_updates=16", "--seed_everything=0"]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with the example's log, and a short run on it."""
    folder = tmp_path_factory.mktemp("maintenance")
    MAINTENANCE.write(folder / "log.csv", episodes=1000)
    counts = ["--data.total_updates=400", "--trainer.val_check_interval=1.0", "--seed_everything=0"]
    main(["fit", *counts, f"--data.source={folder}/log.csv", f"--run_folder={folder}/run"])
    return folder
