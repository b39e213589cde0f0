"""The ε schedules that Zhang et al. derive."""

from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.callbacks._measure import errors_of, online_data
from lightning_rl.callbacks.epsilon_decay import EpsilonSchedule
from lightning_rl.callbacks.target_update import require_target_update
from lightning_rl.errors import ConfigurationError, require_between, require_positive, warn
from lightning_rl.theory import zhang

_INPUTS = {26: ("initial_error", "suboptimal_share"), 17: ("suboptimal_share",), 23: ()}


class TheoremEpsilon(EpsilonSchedule):
    """ε from the paper's equations, constant within an outer loop. N, |A| and γ are the run's.

    Args:
        level: c_ε, the level of exploration, in (0, (1 − γ)²].
        equation: 26 predicts the error from `initial_error`. 17 measures it, and 23 also measures
            the share of suboptimal actions; both need an env with a known Q*.
        initial_error: e₀ = ‖W(0) − W*‖, for eq. 26.
        suboptimal_share: C_max, a bound on the share of suboptimal actions, for eq. 26 and 17.
        max_reward: R_max, the largest absolute reward.
        kappa: The constant that the paper hides in Θ(√N).
        mixing: λ and ν of Assumption 3. If given, Theorem 2's C_d takes the place of |A|.
    """

    def __init__(
        self,
        level: float,
        *,
        equation: Literal[26, 17, 23] = 26,
        initial_error: float | None = None,
        suboptimal_share: float | None = None,
        max_reward: float = 1.0,
        kappa: float = 1.0,
        mixing: tuple[float, float] | None = None,
    ) -> None:
        if equation not in _INPUTS:
            raise ConfigurationError(f"equation must be 26, 17 or 23, but is {equation!r}.")
        given = {"initial_error": initial_error, "suboptimal_share": suboptimal_share}
        for name, value in given.items():
            if (value is None) == (name in _INPUTS[equation]):
                fix = "needs it. Give it" if value is None else "measures it. Remove it"
                raise ConfigurationError(f"{name} is {value}, but eq. {equation} {fix}.")
        if initial_error is not None:
            require_positive("initial_error", initial_error)
        if suboptimal_share is not None:
            require_between("suboptimal_share", suboptimal_share, 0, 1, ends="[)")
        self.level, self.equation, self.mixing = require_positive("level", level), equation, mixing
        self.initial_error, self.suboptimal_share = initial_error, suboptimal_share
        self.max_reward = require_positive("max_reward", max_reward)
        self.kappa = require_positive("kappa", kappa)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != "fit":
            return
        module: Any = pl_module
        data = online_data(trainer, "TheoremEpsilon")
        self._clock, self._gamma = require_target_update(trainer), module.gamma
        if not isinstance(actions := data.num_actions, int):
            raise ConfigurationError(
                "TheoremEpsilon needs one discrete choice at each step, and these actions are "
                "factored. Use EpsilonDecay."
            )
        self._constants: dict[str, Any] = {
            "level": zhang.require_level(self.level, self._gamma),
            "buffer_size": int(data.replay_buffer.storage.max_size) * trainer.world_size,
            "actions": zhang.mixing_factor(actions, *self.mixing) if self.mixing else actions,
            "max_reward": self.max_reward,
            "kappa": self.kappa,
        }
        self._solution = None if self.equation == 26 else data.solution()
        if self.equation != 26 and self._solution is None:
            raise ConfigurationError(
                f"Eq. {self.equation} measures the error, which needs an env with a transition "
                "table. Use equation=26."
            )
        self._by_outer_loop: dict[int, float] = {}
        self._warned: set[str] = set()

    def epsilon(self, trainer: Trainer) -> float:
        outer_loop = self._clock.outer_loops(trainer)
        if outer_loop not in self._by_outer_loop:
            value = self._predicted(outer_loop) if self.equation == 26 else self._measured(trainer)
            self._warn_if_degenerate(outer_loop, value)
            self._by_outer_loop[outer_loop] = min(max(value, 0.0), 1.0)
        return self._by_outer_loop[outer_loop]

    def _predicted(self, outer_loop: int) -> float:
        given: Any = {
            "initial_error": self.initial_error,
            "suboptimal_share": self.suboptimal_share,
        }
        return zhang.predicted_epsilon(outer_loop, gamma=self._gamma, **(self._constants | given))

    def _measured(self, trainer: Trainer) -> float:
        assert self._solution is not None
        module: Any = trainer.lightning_module
        # At a loop's start `TargetUpdate` may not have run yet; later, only the target has W(t,0).
        at_start = trainer.global_step % self._clock.every_n_updates == 0
        errors = errors_of(module.network if at_start else module.target_network, self._solution)
        share = errors["suboptimal_share"] if self.equation == 23 else self.suboptimal_share
        assert share is not None
        error = errors.get("weight_error", errors["q_error"])
        return zhang.measured_epsilon(error, suboptimal_share=share, **self._constants)

    def _warn_if_degenerate(self, outer_loop: int, value: float) -> None:
        if not 0 <= value <= 1:
            fix = "Lower" if value > 1 else "Raise"
            detail = f"it gives {value:.4g} in outer loop {outer_loop}. {fix} level or kappa."
            self._warn(f"clipped to {int(value > 1)}", detail)
        is_flat = self.equation == 26 and self._predicted(0) == self._predicted(1)
        if is_flat or (outer_loop == 1 and 0 <= value == self._by_outer_loop.get(0)):
            self._warn("flat", f"it stays at {value:.4g}. Raise kappa or the buffer size.")

    def _warn(self, fault: str, detail: str) -> None:
        if fault not in self._warned:
            self._warned.add(fault)
            warn(f"The ε of eq. {self.equation} is {fault}: {detail}")
