"""One scale for the scores of all Atari games."""

import csv
from importlib import resources


def human_normalised(game: str, score: float) -> float | None:
    """0 for random play and 1 for a games tester, by the figures in DeepMind's DQN Zoo."""
    with resources.files(__package__).joinpath("atari_scores.csv").open(encoding="utf-8") as file:
        known = next((row for row in csv.DictReader(file) if row["game"] == game), None)
    if known is None:
        return None
    random, human = float(known["random"]), float(known["human"])
    return (score - random) / (human - random)
