"""The commands that need no Trainer. Each is a function, whose arguments are its flags."""

from json import dumps
from typing import Any

from jsonargparse import auto_cli

from lightning_rl.checkpoints.trust import users_modules
from lightning_rl.cli.parser import FunctionParser
from lightning_rl.errors import require_extra
from lightning_rl.export import export
from lightning_rl.modules import load_any_module
from lightning_rl.offline.commands import estimate, record
from lightning_rl.play import play
from lightning_rl.theory import Bound, dqn_bounds, td_bounds


def run(command: str, args: list[str]) -> None:
    functions: dict[str, Any] = {
        "play": play,
        "record": record,
        "estimate": estimate,
        "export": _export,
        "bounds": {"td": _td_bounds, "dqn": _dqn_bounds},
    }
    if command == "tune":
        require_extra("tune", "optuna", "tune")
        from lightning_rl.cli.tune import tune

        return tune(args)
    if command == "study":
        from lightning_rl.cli.study import study  # It imports the plotting libraries.

        functions[command] = study
    auto_cli(
        functions[command],
        args,
        as_positional=False,
        parser_class=FunctionParser,
        prog=f"lightning-rl {command}",
    )


def _export(
    ckpt_path: str,
    output: str,
    *,
    action_mask: bool = False,
    overwrite: bool = False,
    trust: bool = False,
) -> None:
    """Write the greedy policy or the value function as a file that needs no lightning_rl.

    Args:
        ckpt_path: A checkpoint, such as best.ckpt.
        output: A .pt2 (torch.export) or an .onnx file.
        action_mask: Add an input for the legal actions. A model that learnt with masks has it.
        overwrite: Replace the output if it exists.
        trust: Allow imports from the checkpoint's own folder.
    """
    with users_modules([ckpt_path], trusted=trust):
        module = load_any_module(ckpt_path)
        inputs = export(module, output, action_mask=action_mask, overwrite=overwrite)
    print(f"Wrote {output}. Its inputs are batches of: {', '.join(inputs)}")


def _td_bounds(*, json: bool = False, **inputs: Any) -> None:
    """What Theorem 4 of Cayci et al. asks for.

    Args:
        json: Print JSON and not a table.
    """
    bounds = td_bounds(**inputs)
    print(_json(bounds) if json else _table(bounds))


def _dqn_bounds(*, json: bool = False, **inputs: Any) -> None:
    """What Theorems 1 and 2 of Zhang et al. and their corollaries promise.

    Args:
        json: Print JSON and not a table.
    """
    bounds = dqn_bounds(**inputs)
    print(_json(bounds) if json else _table(bounds))


def _json(bounds: dict[str, Bound]) -> str:
    report = {
        **{name: bound.value for name, bound in bounds.items()},
        "hidden_constant_taken_as_1": [name for name, b in bounds.items() if b.hidden_constant],
        "vacuous": {name: bound.vacuous for name, bound in bounds.items() if bound.vacuous},
    }
    return dumps(report, indent=2)


def _table(bounds: dict[str, Bound]) -> str:
    width, lines = max(map(len, bounds)), []
    by_reason: dict[str, list[str]] = {}
    for name, bound in bounds.items():
        is_short_count = isinstance(bound.value, int) and bound.value < 10**12
        value = f"{bound.value:,}" if is_short_count else f"{bound.value:.6g}"
        mark = "*" if bound.hidden_constant else " "
        lines.append(f"{name:<{width}}  {value:>15} {mark} {bound.meaning}")
        if bound.vacuous:
            by_reason.setdefault(bound.vacuous, []).append(name)
    if any(bound.hidden_constant for bound in bounds.values()):
        lines.append("\n* The paper gives the order only; each hidden constant is taken as 1.")
    else:
        lines.append("\nThe theorem has no hidden constants.")
    lines += [f"Vacuous ({', '.join(names)}): {reason}." for reason, names in by_reason.items()]
    return "\n".join(lines)
