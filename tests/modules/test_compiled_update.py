"""`compile_update` against the plain update."""

from functools import partial

import lightning as L
import pytest
import torch
from torch import nn
from torch.optim import LBFGS, Adam, AdamW
from torch.optim.lr_scheduler import OneCycleLR

from examples.maintenance import MAINTENANCE
from lightning_rl import (
    DQN,
    PQN,
    EpsilonDecay,
    OfflineDataModule,
    OnlineDataModule,
    RolloutDataModule,
    RunCheckpoints,
    TargetUpdate,
)
from lightning_rl.data import PrioritySampler
from lightning_rl.distributions import Categorical, ImplicitQuantiles, Quantiles
from lightning_rl.errors import NonFiniteError
from lightning_rl.networks import MLP
from lightning_rl.q_learning import Munchausen
from lightning_rl.schedules import LinearDecay
from tests.helpers import AfterUpdate, assert_same, lean_data, make_trainer
from tests.jobs import Job
from tests.test_any_action import Restricts

# With the default eps, Adam makes a whole step of a gradient that is only rounding.
ADAM = partial(Adam, lr=1e-3, eps=1e-4)
SMALL = partial(MLP, hidden_sizes=[16])
RAINBOW = {"dueling": True, "noisy_std": 0.5, "distribution": Categorical, "priorities": True}
RAINBOW |= {"scale_observations": True, "scale_rewards": True}
PARTS = {
    "max": {"target_rule": "max", "loss": "squared"},
    "double": {},
    "dueling": {"dueling": True},
    "noisy": {"noisy_std": 0.5},
    "priorities": {"priorities": True},
    "categorical": {"distribution": Categorical},
    "quantiles": {"distribution": Quantiles},
    "implicit quantiles": {"distribution": ImplicitQuantiles},
    "munchausen": {"munchausen": Munchausen()},
}


def run(compiled, *callbacks, updates=100, kind=DQN, priorities=False, trainer=(), **options):
    L.seed_everything(0, verbose=False)
    data = lean_data(
        "CartPole-v1",
        total_env_steps=64 + updates,
        warmup_env_steps=64,
        env_steps_per_collect=1,
        updates_per_collect=1,
        batch_size=16,
        counts="total",
        sampler=PrioritySampler() if priorities else None,
    )
    options = {"network": SMALL, "optimizer": ADAM, "lr_scheduler": LinearDecay, **options}
    model = kind((4,), 2, compile_update=compiled, **options)
    settings = {"gradient_clip_val": 0.5, **dict(trainer)}
    checkpoint = settings.pop("ckpt_path", None)
    callbacks = TargetUpdate(10), EpsilonDecay(1.0, 1.0), *callbacks
    make_trainer(*callbacks, **settings).fit(model, data, ckpt_path=checkpoint)
    return model


def outcome(model):
    trainer = model.trainer
    gradients = [weight.grad for weight in model.network.parameters()]
    moments = trainer.optimizers[0].state_dict()["state"]
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.state_dict()
    return model.state_dict(), gradients, moments, progress, model.unlogged_losses


def assert_alike(compiled, plain):
    torch.testing.assert_close(outcome(compiled), outcome(plain), rtol=1e-4, atol=1e-5)


def notices(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if "compile_update" in line]


@pytest.fixture
def traced_only(monkeypatch):
    """The graphs are traced and run as they are, which saves the time of building code."""
    real, graphs = partial(torch.compile, backend="eager"), []
    monkeypatch.setattr(torch, "compile", lambda code, options, **rest: real(code, **rest))
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graphs.append(graph) or graph)
    return graphs


def assert_one_graph(capsys):
    said = capsys.readouterr().out
    assert (said.count("Compiling the update"), "compile_update" in said) == (1, False), said


@pytest.mark.slow
@pytest.mark.parametrize("parts", [RAINBOW, *PARTS.values()], ids=["combined", *PARTS])
def test_a_hundred_compiled_updates_give_the_plain_weights(parts, capsys):
    assert_alike(run(True, **parts), run(False, **parts))
    assert_one_graph(capsys)


def other_learner(name, compiled):
    L.seed_everything(0, verbose=False)
    kind, options = DQN, {"optimizer": ADAM, "compile_update": compiled}
    if name in ("folds", "cql"):
        MAINTENANCE.write("log.csv", episodes=20)
        data = OfflineDataModule("log.csv", total_updates=100, batch_size=20)
        options |= {"cql_alpha": 1.0} if name == "cql" else {}
    elif name == "factored":
        data = OnlineDataModule(
            Restricts, total_env_steps=400, warmup_env_steps=200, updates_per_collect=4
        )
    else:
        kind, options = PQN, options | {"memory_size": 8 * (name == "memory")}
        data = RolloutDataModule("CartPole-v1", total_env_steps=100, num_envs=4, rollout_steps=4)
    model = kind(data.observation_shape, data.num_actions, **options)
    epsilon = [] if name in ("folds", "cql") else [EpsilonDecay(1.0, 1.0)]
    make_trainer(*epsilon).fit(model, data)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["factored", "pqn", "memory", "cql", "folds"])
def test_so_do_those_of_factored_actions_pqn_and_logs(name, capsys):
    compiled, plain = (other_learner(name, on).state_dict() for on in (True, False))
    torch.testing.assert_close(compiled, plain, rtol=1e-3, atol=1e-4)
    assert_one_graph(capsys)


def test_a_long_run_compiles_by_itself_and_a_resume_keeps_its_route(traced_only, monkeypatch):
    monkeypatch.setattr("lightning_rl.modules.q_module._UPDATES_THAT_REPAY_COMPILING", 10)
    for first, then, graphs in (9, 20, 0), (10, 11, 2):
        saver = partial(RunCheckpoints, f"run{first}")
        run("auto", saver(), updates=first)
        run("auto", saver(), updates=then, trainer={"ckpt_path": f"run{first}/last.ckpt"})
        assert len(traced_only) == graphs


def change_gamma(model):
    model.gamma = 0.1


def freeze_a_layer(model):
    model.network.layers[0].requires_grad_(False)


def warm_munchausen(model):
    model.munchausen.temperature = 3.0


@pytest.mark.parametrize(
    ("asked", "change"),
    [
        (True, change_gamma),
        (True, freeze_a_layer),
        (True, warm_munchausen),
        ("auto", freeze_a_layer),
    ],
)
def test_a_change_during_the_run_is_followed(asked, change, traced_only, monkeypatch, capsys):
    monkeypatch.setattr("lightning_rl.modules.q_module._UPDATES_THAT_REPAY_COMPILING", 1)
    options = {"munchausen": Munchausen()} if change is warm_munchausen else {}
    assert_alike(*(run(on, *after_two(change), updates=6, **options) for on in (asked, False)))
    assert (len(traced_only), len(notices(capsys))) == ((2, 0) if asked is True else (1, 1))


@pytest.mark.usefixtures("traced_only")
def test_the_graph_follows_a_scheduler_of_momentum_and_clips_by_value(capsys):
    options = {
        "updates": 12,
        "optimizer": partial(AdamW, eps=1e-4, weight_decay=0.5),
        "lr_scheduler": partial(OneCycleLR, max_lr=0.01, total_steps=13),
        "trainer": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    }
    assert_alike(run(True, **options), run(False, **options))
    assert notices(capsys) == []


@pytest.mark.usefixtures("traced_only")
def test_a_step_size_of_zero_a_reset_and_a_look_at_the_loss_do_what_they_do_plainly(capsys):
    def meddle(trainer, model, batch):
        model.training_step(batch, 0)
        if trainer.global_step == 3:
            trainer.optimizers[0].state.clear()

    options = {"updates": 8, "network": MLP, "lr_scheduler": partial(LinearDecay, updates=5)}
    assert_alike(*(run(on, AfterUpdate(meddle), **options) for on in (True, False)))
    assert notices(capsys) == []


@pytest.mark.parametrize("builds_code", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_compiled_run_resumes_to_the_bit(builds_code, request):
    builds_code or request.getfixturevalue("traced_only")
    compiled = partial(run, True, updates=12, lr_scheduler=partial(LinearDecay, updates=12))
    compiled(RunCheckpoints("run"), trainer={"max_steps": 5})
    resumed = compiled(RunCheckpoints("run"), trainer={"ckpt_path": "run/last.ckpt"})
    assert_same(resumed.state_dict(), compiled().state_dict())


def on_two_ranks():
    ddp = {"strategy": "ddp", "devices": 2}
    assert_alike(*(run(on, updates=40, trainer=ddp, **RAINBOW) for on in (True, False)))


@pytest.mark.slow
def test_on_two_ranks_the_loss_is_compiled_and_ddp_keeps_the_gradients():
    assert Job(2, work=on_two_ranks).output().count("only the loss, as DDP") == 1


@pytest.mark.usefixtures("traced_only")
def test_a_loss_that_is_not_finite_does_not_reach_the_weights():
    class Spoil(L.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            self.model = pl_module
            self.weights = [weight.clone() for weight in pl_module.parameters()]
            if batch_idx == 3:
                batch.reward[0] = torch.nan

    with pytest.raises(NonFiniteError, match="at update 4"):
        run(True, spoil := Spoil())
    assert_same([*spoil.model.parameters()], spoil.weights)


class Halves(L.Callback):
    def on_after_backward(self, trainer, pl_module):
        for weight in pl_module.network.parameters():
            weight.grad /= 2


class Doubled(DQN):
    def training_step(self, batch, batch_idx):
        return 2 * super().training_step(batch, batch_idx)


class Branching(nn.Linear):
    def forward(self, observations):
        return super().forward(observations if observations.sum() > 0 else -observations)


def after_two(add_hook):
    return [AfterUpdate(lambda trainer, model, _: trainer.global_step == 2 and add_hook(model))]


def hook_a_layer(model):
    model.network.register_forward_hook(lambda _, __, output: 2 * output)


def hook_a_weight(model):
    next(model.network.parameters()).register_hook(torch.neg)


def hook_the_module(model):
    model.on_after_backward = partial(Halves().on_after_backward, None, model)


def hook_the_optimizer(model):
    def shrink(*_):
        next(model.network.parameters()).detach().mul_(0.9)

    model.trainer.optimizers[0].register_step_pre_hook(shrink)


@pytest.mark.usefixtures("traced_only")
@pytest.mark.parametrize(
    ("callbacks", "options", "reason"),
    [
        ([Halves()], {}, "Halves has its own on_after_backward"),
        ([], {"kind": Doubled}, "Doubled has its own training_step"),
        ([], {"optimizer": partial(LBFGS, max_iter=1)}, "LBFGS may ask"),
        ([], {"trainer": {"accumulate_grad_batches": 2}}, "gradients are accumulated"),
        (
            [],
            {"network": lambda _, outputs: Branching(4, outputs)},
            "Branching is a layer of your own",
        ),
        (after_two(hook_a_layer), {}, "aside, as a layer has a hook"),
        (after_two(hook_a_weight), {}, "a weight has a hook"),
        (after_two(hook_the_module), {}, "DQN has its own on_after_backward"),
        (after_two(hook_the_optimizer), {}, "the optimiser has a hook"),
    ],
)
@pytest.mark.slow
def test_it_steps_aside_for_what_it_would_skip_and_says_why(callbacks, options, reason, capsys):
    assert_alike(*(run(on, *callbacks, updates=6, **options) for on in (True, False)))
    (line,) = notices(capsys)
    assert reason in line


def test_it_steps_aside_where_there_is_no_compiler(capsys):
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert_same(run(True, updates=4).state_dict(), run(False, updates=4).state_dict())
    (line,) = notices(capsys)
    assert "no C++ compiler" in line
