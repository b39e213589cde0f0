"""Noticing state in the user's parts that changed during a run, and that a resume has lost."""

from collections import Counter
from collections.abc import Iterator

from lightning.pytorch import LightningModule, Trainer

from lightning_rl._lightning.metrics import datamodule_of
from lightning_rl._utils import protocols
from lightning_rl.checkpoints import exactness
from lightning_rl.checkpoints.exactness import Fingerprint
from lightning_rl.checkpoints.supervision import Supervised

_BOOKKEEPING = frozenset(vars(LightningModule())) | {
    *("latest_priorities", "_largest_norm", "_largest_reward", "_watches_norms", "_copied_layers"),
    *("_opt_called", "_step_count", "_last_lr", "_cache", "_warned_capturable_if_run_uncaptured"),
}
_MENDS = {
    "model": "Keep it in a buffer, or save it in on_save_checkpoint.",
    "data": "Keep it in the buffers of an nn.Module, or in a sampler's state_dict.",
}


class LostState:
    """It compares the values that a run changed, and so not the arguments of a part."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._at_start = self._now()

    def changed(self) -> dict[str, Fingerprint]:
        return {
            part: dict(now.items() - self._at_start.get(part, {}).items())
            for part, now in self._now().items()
        }

    def say_what_is_lost(self, changed: dict[str, Fingerprint]) -> None:
        for part in filter(self._at_start.__contains__, changed):
            usual = "Save it in its state_dict, and restore it in load_state_dict."
            mend = _MENDS.get(part.partition(".")[0].partition(" ")[0], usual)
            exactness.say_if_lost(part, changed[part], self._at_start[part], mend)

    def _now(self) -> dict[str, Fingerprint]:
        module, parts = self._trainer.lightning_module, dict(self._parts())
        saved = [*module.state_dict(keep_vars=True).values(), datamodule_of(self._trainer)]
        saved += [each.state for each in self._trainer.optimizers]
        return {
            name: exactness.fingerprint(
                part,
                skip=[each for each in (*saved, *parts.values()) if each is not part],
                ignore=_BOOKKEEPING,
                with_classes=True,
            )
            for name, part in parts.items()
        }

    def _parts(self) -> Iterator[tuple[str, object]]:
        trainer, seen = self._trainer, Counter[str]()
        yield f"model ({type(trainer.lightning_module).__name__})", trainer.lightning_module
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for kind, parts in {
            "callback": trainer.callbacks,  # type: ignore[attr-defined]
            "optimizer": trainer.optimizers,
            "lr_scheduler": schedulers,
            "lr_scheduler's": [f for each in schedulers for f in getattr(each, "lr_lambdas", ())],
        }.items():
            for part in parts:
                seen[name := f"the {kind} {type(part).__name__}"] += 1
                yield name if seen[name] == 1 else f"{name} number {seen[name]}", part
        if protocols.fits(data := datamodule_of(trainer), Supervised):
            for name, part in data.users_parts().items():
                yield f"data.{name} ({type(part).__name__})", part
