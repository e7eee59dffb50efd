"""The whole script learns."""

import pytest
from helpers import is_dqn


@pytest.mark.long
@pytest.mark.atari
def test_cartpole_far_above_random(script, train):
    flags = "--preset classic --device cpu --threads 1 --seed 1 --total-timesteps 40000 --target-return 250"
    flags += " --n-step 5 --gradient-steps 32" * is_dqn(script)  # these get there in far fewer updates
    assert train(flags)["eval_mean"] > 120  # random play lasts about 22 steps
