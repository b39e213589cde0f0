"""Pictures for TensorBoard."""

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_rl._lightning.metrics import current_step, tensorboards


def log_value_figure(trainer: Trainer, tag: str, true: Tensor, learned: Tensor) -> None:
    """Learned against true values. A perfect fit lies on the diagonal."""
    boards = tensorboards(trainer)
    if not (boards and trainer.is_global_zero):
        return
    from matplotlib.figure import Figure  # Not at the top: acting must not need matplotlib.

    figure = Figure(figsize=(4, 4), layout="constrained")
    axes = figure.subplots()
    axes.axline((float(true.mean()),) * 2, slope=1, color="0.6", linewidth=1)
    axes.plot(true.cpu(), learned.cpu(), ".", markersize=8 if len(true) < 100 else 2)
    axes.set(xlabel="true value", ylabel="learned value")
    for board in boards:
        board.experiment.add_figure(tag, figure, current_step(trainer), close=False)
