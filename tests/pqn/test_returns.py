import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_rl.functional import q_lambda_returns

NEVER, SECOND = torch.tensor([False, False, False]), torch.tensor([False, True, False])


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        (NEVER, NEVER, [3.3125, 5.25, 7]),
        (NEVER, SECOND, [3.25, 5, 7]),
        (SECOND, NEVER, [2.5, 2, 7]),
        (SECOND, SECOND, [2.5, 2, 7]),
    ],
)
def test_worked_values(terminated, truncated, expected):
    reward, value = torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 6, 8])
    assert q_lambda_returns(reward, value, terminated, truncated, 0.5, 0.5).tolist() == expected


NUMBER, SHARE = st.floats(-9, 9), st.floats(0, 1)
STEP = st.tuples(NUMBER, NUMBER, st.booleans(), st.booleans())


@given(st.lists(STEP, min_size=1, max_size=9), SHARE, SHARE)
def test_the_return_is_the_weighted_mean_of_the_n_step_returns(steps, gamma, lambda_):
    expected, gained = 0.0, 0.0
    for n, (reward, value, terminated, truncated) in enumerate(steps):
        gained += gamma**n * reward
        is_last = terminated or truncated or n == len(steps) - 1
        weight = lambda_**n * (1 if is_last else 1 - lambda_)
        expected += weight * (gained + (0 if terminated else gamma ** (n + 1) * value))
        if is_last:
            break
    columns = torch.tensor(steps, dtype=torch.float64).T
    returns = q_lambda_returns(*columns[:2], *columns[2:].bool(), gamma, lambda_)
    assert returns[0].item() == pytest.approx(expected, abs=1e-9)
