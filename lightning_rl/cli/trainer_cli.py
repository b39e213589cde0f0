"""`fit`, `validate`, `test` and `predict`."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    seed_everything,
)
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_rl._utils import files
from lightning_rl._utils.config_files import load_yaml
from lightning_rl.callbacks import (
    EnvStepProgressBar,
    EpsilonDecay,
    EpsilonSchedule,
    PenaltyDecay,
    RunCheckpoints,
    TargetUpdate,
)
from lightning_rl.checkpoints import storing, trust
from lightning_rl.checkpoints.upgrade import FORMAT_VERSION
from lightning_rl.cli import placement, saved_config
from lightning_rl.cli.command_line import (
    CONFIG_NAME,
    SCHEDULES,
    CommandLine,
    ConfigAction,
    read_settings,
)
from lightning_rl.cli.parser import Parser
from lightning_rl.cli.predict import write_predictions
from lightning_rl.cli.run_folder import CommandLineCheckpoints, RunFolder, SaveConfig
from lightning_rl.errors import CheckpointError, ConfigurationError, require_count
from lightning_rl.modules import load_any_module

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "devices": 1,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
_SEED_VARIABLE = "PL_GLOBAL_SEED"
_SEEDS = 2**32
_SECONDS_BETWEEN_EVENT_FLUSHES = 10


class TrainerCLI(LightningCLI):
    """Lightning's CLI, with the shapes taken from the data and one folder for each run."""

    def __init__(self, args: list[str]) -> None:
        self.command = args[0]
        self._line, self._folder = CommandLine(self.command, args[1:]), RunFolder(args)
        self._saved: dict[str, Any] = {}
        self._inherited_seed = os.environ.get(_SEED_VARIABLE)
        with (
            contextlib.closing(self._folder),
            trust.users_modules(self._line.checkpoints, trusted=self._line.is_trusted),
            self._own_seed(),
        ):
            super().__init__(
                args=self._line.args,
                parser_class=Parser,
                run=False,  # Else a checkpoint's saved arguments would beat the flags.
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
            self.run()

    @contextlib.contextmanager
    def _own_seed(self) -> Iterator[None]:
        """A later command in this process must not take this one's seed for its parent's."""
        try:
            yield
        finally:
            if self._inherited_seed is None:
                os.environ.pop(_SEED_VARIABLE, None)

    def setup_parser(self, *_: Any, **__: Any) -> None:
        self.parser = make_parser(self.command)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        unvouched = None if self._line.is_trusted else self._line.found_config
        if unvouched is not None:
            saved_config.require_no_code(unvouched)
        settings = self.config = parser.parse_args(self._line.completed())
        if unvouched is not None:
            saved_config.require_only_parts(settings, unvouched, self._line.typed)
        if not isinstance(settings.seed_everything, bool):
            require_count(
                "seed_everything", settings.seed_everything, minimum=0, maximum=_SEEDS - 1
            )
        if self.command == "fit":
            root = settings.trainer.default_root_dir or "."
            settings.ckpt_path = self._folder.find(settings.run_folder, root, settings.ckpt_path)
        elif settings.ckpt_path is None:
            raise ConfigurationError(
                f"{self.command} needs trained weights. Add --ckpt_path best.ckpt."
            )
        if settings.ckpt_path is not None:
            self._read_checkpoint()
        self._choose_seed()

    def _read_checkpoint(self) -> None:
        path = self.config.ckpt_path
        if not files.is_url(path):
            path = self.config.ckpt_path = str(files.local_path(path, "ckpt_path"))
        self._saved = storing.read_file(path)
        storing.check_format(self._saved)
        if self.command == "fit" and "optimizer_states" not in self._saved:
            raise CheckpointError(
                f"{path} holds weights only. Resume from last.ckpt, or start a new run from these "
                f"weights with --initial_weights {path}."
            )
        if self._goes_on_in_place():  # Before a logger can write there.
            self._folder.claim(Path(path).parent)

    def _goes_on_in_place(self) -> bool:
        is_last = "side_files" in self._saved.get(storing.SECTION, {})
        return self.command == "fit" and is_last and not files.is_url(self.config.ckpt_path)

    def _choose_seed(self) -> None:
        """`true`, the default, stands for the saved run's seed, or else for a fresh one."""
        settings, folder, saved = self.config, self._folder.given, None
        if folder is not None and (folder / CONFIG_NAME).exists():
            saved = read_settings(folder / CONFIG_NAME).get("seed_everything")
        if self._saved and settings.get("data.init_args.seed") is None:
            saved = self._saved.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("seed")
        if type(saved) is not int:
            saved = None
        self._is_seed_fresh = settings.seed_everything is True and saved is None
        if self._is_seed_fresh:
            settings.seed_everything = int(self._inherited_seed or secrets.randbelow(_SEEDS))
        elif saved is not None and isinstance(settings.seed_everything, bool):
            settings.seed_everything = saved if saved < _SEEDS else False
        elif self.command == "fit" and saved not in (None, settings.seed_everything):
            raise CheckpointError(
                f"seed_everything is {settings.seed_everything}, but the saved run has {saved}. "
                "Set it back, or start a new run."
            )

    def instantiate_classes(self) -> None:
        settings = self.config
        placement.settle(settings, self._line)
        if self.command == "predict":
            settings.model = settings.data = None
        elif settings.get("data") is None:
            raise ConfigurationError(
                "There is no `data` setting. Pass the run's config.yaml as --config, or --data.env."
            )
        self._instantiate_model_and_data()
        shape = getattr(self.model, "observation_shape", None)
        placement.choose_accelerator(settings.trainer, self._line, shape)
        self.trainer = self.instantiate_trainer(accelerator=settings.trainer.accelerator)
        placement.require_other_nodes(self.trainer)
        if (mine := settings.seed_everything) is False:
            return
        inherited = self._inherited_seed is not None
        seed = placement.seed_of_rank_zero(self.trainer, mine, is_inherited=inherited)
        if seed != mine:
            seed_everything(seed, workers=True)
            self._instantiate_model_and_data()
        if self._is_seed_fresh and self.command != "predict" and self.trainer.is_global_zero:
            print(f"The seed is {seed}. To repeat this run, add --seed_everything {seed}.")

    def _instantiate_model_and_data(self) -> None:
        settings = self.config
        self.config_init = self.parser.instantiate(settings)
        self.datamodule = self.config_init.get("data")
        self.model = self.config_init.get("model") or load_any_module(settings.ckpt_path)
        if settings.initial_weights is not None and settings.ckpt_path is None:
            storing.load_weights(self.model, storing.read_file(settings.initial_weights))

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        built = self.config_init
        options = {**built.trainer, **kwargs}
        given = options["callbacks"] or []
        callbacks: list[Callback] = given if isinstance(given, list) else [given]
        callbacks += [built[key] for key in SCHEDULES if built[key] is not None]
        if options["enable_progress_bar"] is not False and not any(
            isinstance(callback, ProgressBar) for callback in callbacks
        ):
            callbacks.append(EnvStepProgressBar())
        if self.command == "predict":
            options |= {"logger": False, "enable_checkpointing": False}
        if self.command == "predict" or options["fast_dev_run"]:
            return Trainer(**{**options, "callbacks": callbacks})

        root = files.local_folder(options["default_root_dir"] or ".", "trainer.default_root_dir")
        name = self._line.run_name + ("" if self.command == "fit" else f"-{self.command}")
        in_place = self._goes_on_in_place()
        folder = Path(self.config.ckpt_path).parent if in_place else self._folder.choose(root, name)
        callbacks.append(SaveConfig(folder, self._repeatable_settings()))
        has_own = any(isinstance(callback, RunCheckpoints) for callback in callbacks)
        if self.command == "fit" and options["enable_checkpointing"] is not False and not has_own:
            known = {"is_own": in_place or bool(self._folder.given), "resumes": bool(self._saved)}
            callbacks.append(CommandLineCheckpoints(folder, **known, **built.checkpoints))
        if options["logger"] in (None, True):
            options["logger"] = self._tensorboard(folder)
        return Trainer(**{**options, "callbacks": callbacks, "default_root_dir": folder})

    def _repeatable_settings(self) -> dict[str, Any]:
        """The settings that run this again from its start, and that serve the other commands."""
        settings: dict[str, Any] = load_yaml(self.parser.dump(self.config, skip_unset=False))
        left_out = ["trust", "verbose", "run_folder", *["ckpt_path"] * (self.command == "fit")]
        return {key: value for key, value in settings.items() if key not in left_out}

    def _tensorboard(self, folder: Path) -> TensorBoardLogger:
        options: dict[str, Any] = {"flush_secs": _SECONDS_BETWEEN_EVENT_FLUSHES}
        if self.command == "fit" and self._saved:
            # Hides what a killed run logged after its last save, so that there is one curve.
            with storing.reading_entries():
                state = self._saved.get(type(self.datamodule).__qualname__, {})
                options["purge_step"] = state.get("env_steps", self._saved["global_step"]) + 1
        elif self._folder.given is not None:
            options["purge_step"] = 0
        return TensorBoardLogger(folder, name="", version="", **options)

    def run(self) -> None:
        given = {"datamodule": self.datamodule, "ckpt_path": self.config.ckpt_path}
        if self.command == "predict":
            write_predictions(self.trainer, self.model, self.config)
        elif self.command == "fit":
            self.trainer.fit(self.model, **given, weights_only=True)
        else:
            score = self.trainer.test if self.command == "test" else self.trainer.validate
            score(self.model, **given, verbose=self.config.verbose, weights_only=True)


def make_parser(command: str) -> Parser:
    parser = Parser(prog=f"lightning-rl {command}", description=None)
    add = parser.add_argument
    add(
        "-c",
        "--config",
        action=ConfigAction,
        help="A YAML file, or a shipped config such as dqn/cartpole. Later ones override.",
    )
    add("--format_version", type=int, default=FORMAT_VERSION, help="That of a saved config.")
    add("--ckpt_path", type=str | None, help="The checkpoint to use, or a last.ckpt to resume.")
    add("--trust", action="store_true", help="Let the run's folder and config run any code.")
    add(
        "--seed_everything",
        type=bool | int,
        default=True,
        help="The seed. By default the saved run's, or else a fresh one.",
    )
    add("--threads", type=int | None, help="PyTorch's threads on each rank.")
    add("--initial_weights", type=str | None, help="A checkpoint whose weights start a new run.")
    if command == "fit":
        add("--run_folder", type=str | None, help="Start a run here, or go on with the one here.")
    elif command == "predict":
        add(
            "--observations",
            "--source",
            required=True,
            help="A table, a .npy file with an observation in each row, or a .npz of parts.",
        )
        add("--output", help="By default predictions.npz, or for a table predictions.csv.")
        add("--overwrite", action="store_true", help="Replace the output if it exists.")
        add("--decimal", choices=("point", "comma"), help="The decimal mark of a table.")
    else:
        add("--verbose", type=bool, default=True, help="Whether to print the scores.")

    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    for key, base in (("model", LightningModule), ("data", LightningDataModule)):
        parser.add_lightning_class_args(base, key, subclass_mode=True, required=False)
    for name in ("observation_shape", "num_actions"):
        parser.link_arguments(f"data.{name}", f"model.init_args.{name}", apply_on="instantiate")
    add(
        "--target_update",
        type=TargetUpdate | None,
        help="How the target network moves, such as {every_n_updates: 50}.",
    )
    add(
        "--epsilon",
        type=EpsilonDecay | EpsilonSchedule | None,
        help="The ε schedule, such as {start: 1, end: 0.05, env_steps: 10000}.",
    )
    add(
        "--penalty_decay",
        type=PenaltyDecay | None,
        help="The schedule of CQL's penalty, such as {end_factor: 0.01}.",
    )
    parser.add_class_arguments(RunCheckpoints, "checkpoints", skip={"folder"}, instantiate=False)
    return parser


def parse_fit_arguments(argument_lists: Sequence[list[str]]) -> list[Namespace]:
    """The settings of each, with nothing built. A misspelt key or a wrong type is refused."""
    parser = make_parser("fit")
    return [parser.parse_args(CommandLine("fit", args).completed()) for args in argument_lists]
