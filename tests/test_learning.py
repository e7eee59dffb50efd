"""The whole script learns."""

import pytest


@pytest.mark.atari
def test_cartpole_far_above_random(train):
    result = train("--preset classic --device cpu --threads 1 --seed 1 --total-timesteps 40000 --target-return 200")
    assert result["eval_mean"] > 120  # random play lasts about 22 steps
