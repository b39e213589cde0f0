"""`export`: writes the greedy policy or the value function as a file that needs no lightning_rl."""

from lightning_rl.cli.parser import Parser
from lightning_rl.export import export
from lightning_rl.modules import load_any_module


def run(args: list[str]) -> None:
    parser = Parser(prog="lightning-rl export", description=__doc__, allow_abbrev=False)
    parser.add_argument("--ckpt_path", required=True, help="A checkpoint, such as best.ckpt.")
    parser.add_argument("--output", required=True, help="A .pt2 (torch.export) or an .onnx file.")
    parser.add_argument(
        "--action_mask", action="store_true", help="Add an input for the legal actions."
    )
    parser.add_argument(
        "--trust", action="store_true", help="Allow imports from the checkpoint's own folder."
    )
    options = parser.parse_args(args)
    module = load_any_module(options.ckpt_path)
    inputs = export(module, options.output, action_mask=options.action_mask)
    print(f"Wrote {options.output}. Its inputs are batches of: {', '.join(inputs)}")
