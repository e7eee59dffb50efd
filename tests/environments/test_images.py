"""Images outside Atari's own pipeline."""

import json
import shlex

import gymnasium as gym
import numpy as np
import pytest
import torch
from control_tasks import Images
from helpers import CPU, ROOT, checkpoint, held, small, tiny
from torch import nn

LAYOUTS = [  # the task's kwargs, the axes that put its channels first, and the shape that the network sees
    ({"shape": [64, 48, 3]}, (2, 0, 1), (3, 64, 48)),
    ({"shape": [3, 20, 90]}, (0, 1, 2), (3, 20, 90)),
    ({"shape": [12, 8, 8]}, (0, 1, 2), (12, 8, 8)),
    ({"shape": [2, 9, 7, 3]}, (0, 3, 1, 2), (6, 9, 7)),
    ({"shape": [37, 41]}, (2, 0, 1), (1, 37, 41)),
    ({"shape": [10, 10, 4], "dtype": "bool", "high": 1}, (2, 0, 1), (4, 10, 10)),
    ({"shape": [3, 3, 9], "high": 2, "masked": True}, (2, 0, 1), (9, 3, 3)),
    ({"shape": [12, 12, 1], "dtype": "float32", "high": 1}, (2, 0, 1), (1, 12, 12)),
]


def images(**kwargs):
    return f"--env-id control_tasks:Images-v0 --env-kwargs '{json.dumps(kwargs)}'"


@pytest.mark.scripts("qrdqn_atari", "ppo_atari")
@pytest.mark.parametrize(("kwargs", "axes", "shape"), LAYOUTS)
def test_an_image_is_stored_exactly_and_reaches_convolutions_scaled(script, train, spy, kwargs, axes, shape):
    runs, convs = spy(script.Run, "finish"), spy(nn.Conv2d, "forward")
    train(f"{tiny(script)} {images(**kwargs)} --total-timesteps 4 --run-dir run")
    run, real = runs[0][0], np.array([np.atleast_3d(x).transpose(axes).reshape(shape) for x in Images.shown[-5:-1]])
    encoder = next(x for x in run.agent.online.modules() if isinstance(x, script.Encoder))
    stored = held(run.buffer).obs if hasattr(script, "ReplayBuffer") else run.buffer.obs.flatten(0, 1)
    assert stored.dtype == (torch.float32 if real.dtype == np.float32 else torch.uint8)
    assert encoder.seen(stored).shape == (4, *shape) and encoder.seen(stored).numpy().tobytes() == real.tobytes()
    convs.clear()
    run.agent.act(stored)
    np.testing.assert_allclose(convs[0][1], real / kwargs.get("high", 255), rtol=1e-6)
    assert script.load_policy("run")(Images.shown[-1], [0, 0, 1]) == 2


@pytest.mark.once
@pytest.mark.parametrize("preset", ["reference", "fast"])
def test_fitted_convolutions_see_every_pixel_of_any_size(script, preset):
    convs = script.PRESETS[preset].convs
    for sides in zip(range(1, 100), range(120, 21, -1), strict=True):
        for _, kernel, stride in script.fit_convs(convs, sides := np.array(sides)):
            assert all(kernel <= sides) and all(np.array(stride) <= kernel) and not any((sides - kernel) % stride)
            sides = (sides - kernel) // stride + 1
    minatar = [(channels, (3, 3), (1, 1)) for channels, _, _ in convs]
    assert list(script.fit_convs(convs, np.array([10, 10]))) == minatar


@pytest.mark.scripts("dqn_atari")
def test_the_replay_holds_bytes_and_without_convolutions_an_image_is_a_vector(script):
    args = script.parse_args(shlex.split("--preset fast --env-id control_tasks:PixelCatch-v0"))
    envs = script.Environments(args)
    assert script.ReplayBuffer(args, envs.row_shape, envs.dtype, CPU).gib == pytest.approx(1.15, abs=0.01)
    flat = script.Environments(script.replace(args, convs=()))
    assert (flat.obs_shape, flat.dtype) == ((1, 64 * 64 * 3), torch.float32)


@pytest.mark.once
def test_each_channel_has_a_mean_of_its_own(script, train):
    train(f"{tiny(script)} --env-id control_tasks:PixelCatch-v0 --center-frames --total-timesteps 4 --run-dir run")
    mean = checkpoint("run")["agent"]["online"]["body.encoder.mean_frame"]
    assert mean[-1].mean(0).tolist() == pytest.approx([52.5, 84.375, 52.5])  # the paddle's row


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_strides_follow_the_images_size(script):
    for shape, layers in {(7, 7, 3): 2, (17, 3, 3): 2, (84, 84): 3, (210, 160, 3): 3}.items():
        encoder = script.PartEncoder(None, list(shape), 0, 255, "uint8")
        for layer in encoder.convs[::2]:
            layer.weight.data.fill_(0.01), layer.bias.data.zero_()
        encoder(pixels := torch.ones(1, 1, *shape, requires_grad=True)).sum().backward()
        assert len(encoder.convs) == 2 * layers and encoder.width <= 1_200 and pixels.grad.all()


@pytest.mark.scripts("sacd_rnn_pomdp")
def test_flickering_pong_blanks_half_of_its_frames_and_trains(script, train, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    env = gym.make("flickering_atari:FlickeringPong-v0")
    env.reset(seed=0)
    frames = np.array([env.step(0)[0] for _ in range(200)])
    assert frames.shape == (200, 84, 84) and frames.dtype == np.uint8 and 80 < frames.any((1, 2)).sum() < 120
    assert env.unwrapped.ale.getEpisodeFrameNumber() == 800
    assert train(f"{small(script)} --env-id flickering_atari:FlickeringPong-v0 --total-timesteps 12")["updates"] == 3
