"""`bounds`: what the papers' theorems ask for and promise."""

import json
from collections.abc import Callable

from jsonargparse import Namespace

from lightning_rl.cli.parser import Parser
from lightning_rl.theory import Bound, dqn_bounds, td_bounds

_CALCULATORS: dict[str, Callable[..., dict[str, Bound]]] = {"td": td_bounds, "dqn": dqn_bounds}


def run(args: list[str]) -> None:
    parser = Parser(prog="lightning-rl bounds", description=__doc__)
    papers = parser.add_subcommands(dest="paper")
    for name, calculator in _CALCULATORS.items():
        options = Parser(allow_abbrev=False)
        options.add_function_arguments(calculator)
        options.add_argument("--json", action="store_true", help="Print JSON and not a table.")
        papers.add_subcommand(name, options, help=(calculator.__doc__ or "").splitlines()[0])
    parsed = parser.parse_args(args)
    inputs: Namespace = parsed[parsed.paper]
    as_json = inputs.pop("json")
    bounds = _CALCULATORS[parsed.paper](**inputs.as_dict())
    print(_json(bounds) if as_json else _table(bounds))


def _json(bounds: dict[str, Bound]) -> str:
    report = {
        **{name: bound.value for name, bound in bounds.items()},
        "hidden_constant_taken_as_1": [name for name, b in bounds.items() if b.hidden_constant],
        "vacuous": {name: bound.vacuous for name, bound in bounds.items() if bound.vacuous},
    }
    return json.dumps(report, indent=2)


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
