"""The commands by name. It imports no library, so that `--help` answers at once."""

from lightning_rl.errors import ConfigurationError, suggestion

TRAINER_COMMANDS = {
    "fit": "Train an agent, or resume a run.",
    "validate": "Score a checkpoint on the validation episodes.",
    "test": "Score a checkpoint on episodes of its own.",
    "predict": "Write a checkpoint's outputs for saved observations, or for a table.",
}
OWN_COMMANDS = {
    "play": "Print a checkpoint's scores, and film an episode.",
    "record": "Write a checkpoint's episodes as a table or a Minari dataset.",
    "estimate": "Judge from a log what a checkpoint's policy is worth.",
    "export": "Write the policy as a file that needs no lightning_rl.",
    "study": "Run a sweep over settings and seeds, with tables and a figure.",
    "bounds": "Compute what the papers' theorems ask for and promise.",
}


def overview() -> str:
    rows = (f"  {name:<10}{text}" for name, text in (TRAINER_COMMANDS | OWN_COMMANDS).items())
    return "\n".join(
        [
            "usage: lightning-rl COMMAND [OPTIONS]\n",
            "Value-based reinforcement learning. To learn any Gymnasium env:\n",
            "  lightning-rl fit --data.env CartPole-v1\n",
            "To learn from a table of past decisions:\n",
            "  lightning-rl fit --config offline/cql --data.source log.csv\n",
            "commands:",
            *rows,
            "\nEach command has a --help of its own.",
        ]
    )


def require_command(word: str) -> None:
    """A flag passes, as Lightning takes `--config FILE` before the command too."""
    known = TRAINER_COMMANDS | OWN_COMMANDS
    if word not in known and not word.startswith("-"):
        raise ConfigurationError(
            f"There is no command {word!r}.{suggestion(word, known)} The commands are "
            f"{', '.join(known)}."
        )
