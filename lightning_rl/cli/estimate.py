"""`estimate`: what a checkpoint's policy is worth, judged from a log by fitted Q evaluation."""

import contextlib
import dataclasses
import json
import sys

import torch
from lightning.pytorch import LightningDataModule

from lightning_rl.checkpoints import storing
from lightning_rl.cli.parser import Parser
from lightning_rl.errors import ConfigurationError, require_count, warn
from lightning_rl.modules import NeuralTD, load_any_module
from lightning_rl.offline.estimates import UPDATES, Estimate, estimate_on
from lightning_rl.offline.log_networks import LARGE_OBSERVATION_BYTES
from lightning_rl.offline.sources import read_log
from lightning_rl.offline.tables.options import TableOptions

_NOT_COVERED = (
    "The interval covers the chance in which episodes were logged. It does not cover what the "
    "deciders knew and the log does not show, a world that has changed since, an error of the "
    "fitted network, or the optimism of judging a policy on the log that it learnt from."
)


def run(args: list[str]) -> None:
    parser = Parser(prog="lightning-rl estimate", description=__doc__, allow_abbrev=False)
    parser.add_argument("--ckpt_path", required=True, help="A checkpoint, such as best.ckpt.")
    parser.add_argument(
        "--source",
        required=True,
        help="A table, a Minari dataset's id or folder, or a run's folder.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object, and no more.")
    parser.add_class_arguments(TableOptions, "table")
    parser.add_argument("--updates", type=int, default=UPDATES, help="For each network fitted.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds those networks.")
    parser.add_argument(
        "--trust", action="store_true", help="Allow imports from the checkpoint's own folder."
    )
    options = parser.parse_args(args)
    updates = require_count("--updates", options.updates)
    seed = require_count("--seed", options.seed, minimum=0)
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        model = load_any_module(options.ckpt_path)
        if isinstance(model, NeuralTD):
            raise ConfigurationError(f"{options.ckpt_path} holds values and no policy to judge.")
        table = _table_options(options.ckpt_path, TableOptions(**options.table.as_dict()))
        log = read_log(options.source, table, model.spaces)
        print(log.summary(options.source), flush=True)
        if log.spaces.observation_bytes <= LARGE_OBSERVATION_BYTES:
            torch.set_num_threads(1)  # More only slow a small network down.
        found = estimate_on(log, model, seed, updates)
        print(_report(found, model.gamma, is_cut=bool(log.is_cut.any())), flush=True)
    for warning in found.warnings:
        warn(warning)
    if options.json:
        print(json.dumps(found._asdict()))


def _table_options(ckpt_path: str, given: TableOptions) -> TableOptions:
    """The model knows its columns, but not how its table's episodes were meant."""
    settings = storing.read_file(ckpt_path).get(LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY)
    saved = (settings or {}).get("table") or {}
    return dataclasses.replace(
        given,
        step="" if given.step is None and saved.get("step") == "" else given.step,
        stops_terminate=given.stops_terminate or saved.get("stops_terminate", False),
    )


def _report(found: Estimate, gamma: float, *, is_cut: bool) -> str:
    interval = f"{found.low:,.5g} to {found.high:,.5g}"
    worth = f"{found.value:,.5g}, with a 95% interval from {interval}"
    if not found.reliable:
        worth = f"unknown; this log's guess of {interval} is not to be relied on"
    lines = [
        f"\nThe mean return from the log's first states, discounted by {gamma:g} a step:",
        f"  under the policy:    {worth}",
        f"  as it was logged:    {found.logged_value:,.5g}",
        *(["Both count what would have followed where an episode merely stops."] if is_cut else []),
        _NOT_COVERED,
    ]
    return "\n".join(lines)
