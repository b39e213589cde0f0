"""`fit`, `validate`, `test` and `predict`."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_rl._lightning.cli import OpenCLI
from lightning_rl._utils import files
from lightning_rl.callbacks import (
    EnvStepProgressBar,
    EpsilonDecay,
    EpsilonSchedule,
    PenaltyDecay,
    RunCheckpoints,
    TargetUpdate,
)
from lightning_rl.checkpoints import storing
from lightning_rl.cli import default_recipe, placement, run_folder
from lightning_rl.cli.arguments import CONFIG_FLAGS, typed_settings, values_of
from lightning_rl.cli.parser import ConfigAction, Parser
from lightning_rl.cli.predict import OUTPUT, write_predictions
from lightning_rl.cli.run_place import RunPlace
from lightning_rl.cli.saved_config import require_only_parts
from lightning_rl.errors import CheckpointError, ConfigurationError, require_count
from lightning_rl.modules import load_any_module

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "devices": 1,
    "val_check_interval": 0.05,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
_DESCRIPTION = (
    "Value-based reinforcement learning. Beside the commands below there are `study` (a sweep), "
    "`bounds` (the papers' theorems), `play`, `record`, `estimate` and `export`, each with a "
    "--help of its own."
)
_SCHEDULES = ("target_update", "epsilon", "penalty_decay")
_ENV_FLAGS = ("--data.env", "--data.init_args.env", "--data.source")
_SECONDS_BETWEEN_EVENT_FLUSHES = 10


class TrainerCLI(OpenCLI):
    """Lightning's CLI, with the shapes taken from the data and one folder for each run."""

    def __init__(self, args: list[str]) -> None:
        self._place = RunPlace(args)
        self._typed, self._unnamed_config = typed_settings(args), _saved_config(args)
        if self._unnamed_config is not None:
            args = [args[0], "--config", str(self._unnamed_config.absolute()), *args[1:]]
        if args[:1] in (["test"], ["validate"]):
            args = placement.with_saved_one_lifted(args)
        self._derived: dict[str, Any] | None = None
        # Last, or the `ckpt_path: null` of a saved config named after it would start a new run.
        args = [*args, *(f"--ckpt_path={path}" for path in values_of(("--ckpt_path",), args)[-1:])]
        with contextlib.closing(self._place):
            super().__init__(
                args=args,
                parser_class=Parser,
                parser_kwargs={"prog": "lightning-rl", "description": _DESCRIPTION},
                trainer_defaults=_TRAINER_DEFAULTS,
                save_config_callback=None,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    # Parsing

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = self.parser_class(allow_abbrev=False, **kwargs)
        parser.add_argument(
            "-c",
            "--config",
            action=ConfigAction,
            help="A YAML file, or a shipped config such as dqn/cartpole. Later ones override.",
        )
        return parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{k}": value for k, value in self.trainer_defaults.items()})
        for key, base in (("model", LightningModule), ("data", LightningDataModule)):
            parser.add_lightning_class_args(base, key, subclass_mode=True, required=False)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in ("observation_shape", "num_actions"):
            parser.link_arguments(f"data.{name}", f"model.init_args.{name}", apply_on="instantiate")
        parser.add_argument(
            "--target_update",
            type=TargetUpdate | None,
            help="The outer loop, such as {every_n_updates: 50}.",
        )
        parser.add_argument(
            "--epsilon",
            type=EpsilonDecay | EpsilonSchedule | None,
            help="The ε schedule, such as {start: 1, end: 0.05, env_steps: 10000}.",
        )
        parser.add_argument(
            "--penalty_decay",
            type=PenaltyDecay | None,
            help="The schedule of CQL's penalty, such as {end_factor: 0.01}.",
        )
        parser.add_class_arguments(
            RunCheckpoints, "checkpoints", skip={"folder"}, instantiate=False
        )
        parser.add_argument(
            "--threads", type=int | None, help="PyTorch's threads on each rank. Small nets want 1."
        )
        parser.add_argument(
            "--initial_weights",
            type=str | None,
            help="A checkpoint whose weights a new run starts from, with all else fresh.",
        )

    def add_arguments_of(self, subcommand: str, parser: LightningArgumentParser) -> None:
        if subcommand == "fit":
            parser.add_argument(
                "--run_folder",
                type=str | None,
                help="Start a run in this folder, or go on with the one that is there.",
            )
        if subcommand == "predict":
            parser.add_argument(
                "--observations",
                "--source",
                required=True,
                help="A table, a .npy file with an observation in each row, or a .npz of parts.",
            )
            parser.add_argument("--output", default=OUTPUT, help="For a table, predictions.csv.")
            parser.add_argument(
                "--decimal", choices=("point", "comma"), help="The decimal mark of a table."
            )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        is_told_all = values_of((*CONFIG_FLAGS, "--run_folder"), args)
        if self._unnamed_config is None and (is_told_all or not values_of(("--ckpt_path",), args)):
            args = default_recipe.with_default_config(args)
        self._name = _run_name(args)
        place = None if args[:1] == ["predict"] else default_recipe.place_after_default(args)
        if place is not None:
            # Without `--print_config`, which is to show the derived settings too.
            first = parser.parse_args([arg for arg in args if not arg.startswith("--print_config")])
            settings = first[first.subcommand]
            saved = storing.read_file(settings.ckpt_path) if settings.ckpt_path else {}
            self._derived = saved.get(run_folder.DERIVED_KEY) or default_recipe.derive(settings)
            args = [*args[:place], f"--config={json.dumps(self._derived)}", *args[place:]]
        super().parse_arguments(parser, args)

    @property
    def settings(self) -> Namespace:
        return self.config[self.config.subcommand]

    def after_parsing(self) -> None:
        """Read the checkpoint. Saved arguments never beat flags: conflicts are refused."""
        settings, self._saved = self.settings, None
        if self._unnamed_config is not None:
            require_only_parts(settings, self._unnamed_config, self._typed)
        if not isinstance(settings.seed_everything, bool):
            require_count("seed_everything", settings.seed_everything, minimum=0, maximum=2**32 - 1)
        if self.config.subcommand == "fit":
            self._place.find(settings)
        if settings.ckpt_path is None:
            return
        if not files.is_url(settings.ckpt_path):
            settings.ckpt_path = str(files.local_path(settings.ckpt_path, "ckpt_path"))
        self._saved = storing.read_file(settings.ckpt_path)
        storing.check_format(self._saved)
        settings.weights_only = True
        if self.config.subcommand != "fit":
            return
        if "optimizer_states" not in self._saved:
            raise CheckpointError(
                f"{settings.ckpt_path} holds weights only. Resume from last.ckpt, or start a new "
                f"run from these weights with --initial_weights {settings.ckpt_path}."
            )
        if self._goes_on_in_place():  # Before a logger can write there.
            self._place.claim(Path(settings.ckpt_path).parent)
        saved_data = self._saved.get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {})
        if settings.get("data.init_args.counts") is not None:
            settings.data.init_args.counts = saved_data.get("counts", "per_rank")
        seed = saved_data.get("seed")
        if not isinstance(seed, int) or settings.get("data.init_args.seed") is not None:
            return
        if isinstance(settings.seed_everything, bool):
            settings.seed_everything = seed if seed < 2**32 else False
        elif settings.seed_everything != seed:
            raise CheckpointError(
                f"seed_everything is {settings.seed_everything}, but the saved run has {seed}. "
                "Set it back, or start a new run."
            )

    def _goes_on_in_place(self) -> bool:
        is_last = self._saved is not None and "side_files" in self._saved[storing.SECTION]
        is_local = is_last and not files.is_url(self.settings.ckpt_path)
        return self.config.subcommand == "fit" and is_local

    # Building

    def instantiate_classes(self) -> None:
        settings, command = self.settings, self.subcommand
        placement.settle(settings)
        if command != "fit" and settings.ckpt_path is None:
            raise ConfigurationError(f"{command} needs trained weights. Add --ckpt_path best.ckpt.")
        for key in {"fit": ("model", "data"), "predict": ()}.get(str(command), ("data",)):
            if settings.get(key) is None:
                raise ConfigurationError(
                    f"There is no `{key}` setting. Pass a config, such as --config dqn/cartpole."
                )
        config = self.config.clone()
        if command == "predict":
            config[command].model = config[command].data = None
        self.config_init = self.parser.instantiate(config)
        self.datamodule = self.config_init[command].get("data")
        self.model = self.config_init[command].get("model") or load_any_module(settings.ckpt_path)
        if self._derived and command == "fit":
            rank_zero_only(print)(default_recipe.summary(settings, self.model.observation_shape))
        if settings.initial_weights is not None and settings.ckpt_path is None:
            storing.load_weights(self.model, storing.read_file(settings.initial_weights))
        self.trainer = self.instantiate_trainer()
        placement.require_other_nodes(self.trainer)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        built = self.config_init[self.subcommand]
        options = {**built.trainer, **kwargs}
        given = options["callbacks"] or []
        callbacks: list[Callback] = given if isinstance(given, list) else [given]
        callbacks += [built[key] for key in _SCHEDULES if built[key] is not None]
        if options["enable_progress_bar"] is not False and not any(
            isinstance(callback, ProgressBar) for callback in callbacks
        ):
            callbacks.append(EnvStepProgressBar())
        if self.subcommand == "predict":
            options |= {"logger": False, "enable_checkpointing": False}
        if self.subcommand == "predict" or options["fast_dev_run"]:
            return Trainer(**{**options, "callbacks": callbacks})

        root = files.local_folder(options["default_root_dir"] or ".", "trainer.default_root_dir")
        if self._goes_on_in_place():
            folder = Path(self.settings.ckpt_path).parent
        else:
            folder = self._place.choose(root, self._name, str(self.subcommand))
        derived = self._derived or (self._saved or {}).get(run_folder.DERIVED_KEY)
        text = self.parser_of(self.subcommand).dump(self._repeatable_settings(), skip_unset=False)
        callbacks.append(run_folder.SaveConfig(folder, text, derived))
        if self.subcommand == "fit" and options["enable_checkpointing"] is not False:
            is_own, resumes = self._place.given is not None, self._saved is not None
            if is_own and not resumes:
                run_folder.require_same_run(folder, text)
            known = {"is_own": is_own or self._goes_on_in_place(), "resumes": resumes}
            callbacks.append(
                run_folder.CommandLineCheckpoints(folder, **known, **built.checkpoints)
            )
        if options["logger"] in (None, True):
            options["logger"] = self._tensorboard(folder)
        return Trainer(**{**options, "callbacks": callbacks, "default_root_dir": folder})

    def _repeatable_settings(self) -> Namespace:
        """The settings that run this again from its start."""
        settings = self.settings.clone()
        if self.subcommand == "fit":
            settings.ckpt_path = None
        # Left out, so that the file also serves the other commands.
        for key in ("verbose", "weights_only", "run_folder"):
            settings.pop(key, None)
        return settings

    def _tensorboard(self, folder: Path) -> TensorBoardLogger:
        options: dict[str, Any] = {"flush_secs": _SECONDS_BETWEEN_EVENT_FLUSHES}
        if self.subcommand == "fit" and self._saved is not None:
            # Hides what a killed run logged after its last save, so that there is one curve.
            with storing.reading_entries():
                state = self._saved.get(type(self.datamodule).__qualname__, {})
                options["purge_step"] = state.get("env_steps", self._saved["global_step"]) + 1
        elif self._place.given is not None:
            options["purge_step"] = 0
        return TensorBoardLogger(folder, name="", version="", **options)

    def predict(self, **_: Any) -> None:
        settings = self.settings
        write_predictions(
            self.trainer, self.model, settings.observations, settings.output, settings.decimal
        )


def parse_fit_arguments(argument_lists: Sequence[list[str]]) -> list[Namespace]:
    """The settings of each, with nothing built. A misspelt key or a wrong type is refused."""
    parsed: list[Namespace] = []

    class AllParsed(Exception):
        """Leaves LightningCLI's constructor, which would go on to build and to run."""

    class ParseOnly(TrainerCLI):
        def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
            parsed.extend(parser.parse_args(["fit", *each]).fit for each in argument_lists)
            raise AllParsed

    with contextlib.suppress(AllParsed):
        ParseOnly([])
    return parsed


def _saved_config(args: list[str]) -> Path | None:
    """Without a config of its own, a command on a run's checkpoint takes that run's."""
    paths = values_of(("--ckpt_path",), args)
    if not paths or values_of((*CONFIG_FLAGS, "--model", "--data"), args) or args[0] == "predict":
        return None
    starts_or_goes_on = values_of(("--run_folder",), args) and values_of(_ENV_FLAGS, args)
    if starts_or_goes_on or files.is_url(paths[-1]):
        return None
    saved = files.local_path(paths[-1], "ckpt_path").parent / run_folder.CONFIG_NAME
    return saved if saved.is_file() else None


def _run_name(args: list[str]) -> str:
    """The stem of the first config, or for a saved run the name of its folder."""
    paths = [Path(value) for value in values_of(CONFIG_FLAGS, args) if "{" not in value]
    if not paths:
        return "run"
    is_saved = paths[0].name == run_folder.CONFIG_NAME
    return paths[0].absolute().parent.name if is_saved else paths[0].stem
