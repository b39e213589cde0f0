import shutil
import zipfile
from pathlib import Path

import pytest

from lightning_rl._utils.config_files import shipped_configs
from tests.helpers import ROOT, run_python


@pytest.mark.slow
def test_importing_the_modules_leaves_the_data_plane_alone():
    run_python(
        "-c",
        "import sys, lightning_rl; assert 'torch' not in sys.modules\n"
        "lightning_rl.DQN((4,), 2).act([0, 0, 0, 0])\n"
        "assert not {'torchrl', 'gymnasium', 'ale_py'} & set(sys.modules)",
    )


def test_the_wheel_holds_the_configs_and_trains_outside_the_checkout(monkeypatch):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir=dist", ROOT)
    (wheel,) = Path("dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"lightning_rl/configs/{name}.yaml" for name in shipped_configs()} < set(names)
    assert "lightning_rl/py.typed" in names

    shutil.unpack_archive(wheel, "site", "zip")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    result = run_python(
        "-c",
        "import lightning_rl.cli; print(lightning_rl.__file__); lightning_rl.cli.main()",
        *("fit", "--config=dqn/cartpole", "--data.total_env_steps=812"),
    )
    assert result.stdout.startswith(str(Path("site").absolute()))
    assert "Best val/return" in result.stdout
