import itertools

import pytest

from examples import (
    custom_env,
    custom_network,
    evaluate_policy,
    own_module,
    torchrl_dqn_loss,
    torchrl_sac_loss,
)

FOUR_TIMES_A_RANDOM_POLICY = 90


@pytest.mark.slow
def test_custom_env():
    model = custom_env.main()
    for floor, call in itertools.permutations(range(5), 2):
        mask = [floor > 0, True, floor < 4]
        assert model.act({"floor": floor, "call": call}, action_mask=mask) == (call > floor) * 2 - 1


@pytest.mark.slow
def test_custom_network():
    assert custom_network.main() > FOUR_TIMES_A_RANDOM_POLICY


@pytest.mark.slow
def test_own_module():
    assert own_module.main() > FOUR_TIMES_A_RANDOM_POLICY


@pytest.mark.slow
def test_evaluate_policy():
    upright, falling = evaluate_policy.main()
    assert falling < 5 < 12 < upright < 20  # At γ = .95, never failing is worth 20.


@pytest.mark.slow
def test_torchrl_dqn_loss():
    assert torchrl_dqn_loss.main() > FOUR_TIMES_A_RANDOM_POLICY


@pytest.mark.slow
def test_torchrl_sac_loss():
    assert torchrl_sac_loss.main() > -500  # Acting at random scores about -1,200.
