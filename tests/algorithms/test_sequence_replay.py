"""The sequence replay against a naive one."""

import itertools
import json
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import sacd_rnn_pomdp as sacd
import torch
from helpers import CPU, SEEDED, counter, stacked
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from toy_envs import Counter

pytestmark = pytest.mark.scripts("sacd_rnn_pomdp")
PARTS = {"observation": {"shape": [3], "dtype": "int16"}}  # environment, episode, step
EPISODES = st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=4)


Step = namedtuple("Step", "obs next_obs ended")


def row(lane, episode, t, terminated=False):
    fields = {"action": np.int32(t - 1), "reward": np.float32(t / 2), "terminated": np.bool_(terminated)}
    return {"observation": np.int16([lane, episode, t])} | fields


def play(lane, episodes, first_episode=0):
    for number, (length, dies) in enumerate(itertools.cycle(episodes), first_episode):
        for t in range(1, length + 1):
            after = row(lane, number, t, dies and t == length)
            yield Step(row(lane, number, t - 1), after, t == length)


def add(buffer, steps):
    before, after, ended = zip(*steps, strict=True)
    buffer.add(stacked(before), stacked(after), np.array(ended))


def contents(buffer):
    """Each window that a large batch holds: its rows as lists and its mask, without the padding."""
    found = []
    for rows, mask in buffer.sample(1500, buffer.room, CPU):
        keys = torch.cat([rows["observation"].transpose(0, 1).flatten(1), mask.T], 1).numpy()
        for i in np.unique(keys, axis=0, return_index=True)[1]:
            n = int(mask[:, i].nonzero().max()) + 1
            found.append(({name: x[: n + 1, i].tolist() for name, x in rows.items()}, mask[:n, i].tolist()))
    return {json.dumps(window, sort_keys=True) for window in found}


class NaiveLane:
    """Keeps every episode for ever, and knows which windows lie within the last `size` rows."""

    def __init__(self, size, window, burn_in):
        self.size, self.window, self.burn_in, self.episodes, self.ended = size, window, burn_in, [], True

    def add(self, step):
        self.episodes += [[step.obs]] * self.ended
        self.episodes[-1].append(step.next_obs)
        self.ended = step.ended

    def held(self):
        first = -sum(map(len, self.episodes))
        for episode in self.episodes:
            for start in range(0, len(episode) - 1, self.window):
                burn_in = min(start, self.burn_in)
                rows = episode[start - burn_in : start + self.window + 1]
                if first + start - burn_in >= -self.size:
                    columns = {name: [x[name].tolist() for x in rows] for name in rows[0]}
                    yield json.dumps((columns, [t >= burn_in for t in range(len(rows) - 1)]), sort_keys=True)
            first += len(episode)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture], **SEEDED)
@given(
    lanes=st.lists(EPISODES, min_size=1, max_size=3),
    shape=st.tuples(st.integers(1, 5), st.integers(0, 6), st.integers(0, 12)),
    resume_at=st.integers(0, 40),
)
def test_every_window_equals_a_naive_store(lanes, shape, resume_at):
    window, burn_in, spare = shape
    size = window + burn_in + 1 + spare
    args = sacd.Args(window=window, burn_in=burn_in, num_envs=len(lanes), buffer_size=size * len(lanes))
    buffer, naive = sacd.SequenceReplay(args, PARTS, CPU), [NaiveLane(size, window, burn_in) for _ in lanes]
    players = [play(i, episodes) for i, episodes in enumerate(lanes)]
    for t in range(40):
        if t == resume_at:
            torch.save(sacd.FORMAT | buffer.state_dict(), "replay.pt")
            buffer = sacd.SequenceReplay(args, PARTS, CPU)
            buffer.load_state_dict(sacd.load(Path("replay.pt"), replay=True))
            players = [play(i, episodes, 100) for i, episodes in enumerate(lanes)]
            for lane in naive:
                lane.ended = True
        add(buffer, steps := [next(player) for player in players])
        for lane, step in zip(naive, steps, strict=True):
            lane.add(step)
        assert contents(buffer) == {held for lane in naive for held in lane.held()}


def filled(lanes, steps, **settings):
    buffer = sacd.SequenceReplay(sacd.Args(num_envs=len(lanes), **{"buffer_size": 4000} | settings), PARTS, CPU)
    for transitions in itertools.islice(zip(*itertools.starmap(play, enumerate(lanes)), strict=True), steps):
        add(buffer, transitions)
    return buffer


def test_every_step_is_equally_likely():
    buffer = filled([[(1, True), (7, False)], [(8, True)]], 8, window=3, burn_in=2)
    groups = buffer.sample(20_000, 5, CPU)
    steps = torch.cat([rows["observation"][1:][mask] for rows, mask in groups])
    counts = steps.unique(dim=0, return_counts=True)[1]
    assert len(groups) > 1 and counts.tolist() == pytest.approx([20_000 / 7] * 16, rel=0.06)


def test_small_batches_give_a_window_of_one_step_its_share_beside_long_ones():
    """The last step of each of these episodes is a window of its own."""
    buffer = filled([[(101, True)], [(101, True)]], 303, window=100, burn_in=0)
    lengths = torch.cat([mask.sum(0) for _ in range(400) for _, mask in buffer.sample(12, buffer.room, CPU)])
    assert (lengths == 1).float().mean() == pytest.approx(0.5, abs=0.02) and set(lengths.tolist()) == {1, 100}


def test_a_cpu_gets_little_padding_and_a_graph_one_shape():
    buffer = filled([[(10, True)] * 9 + [(190, True)]], 280)
    groups = buffer.sample(32, buffer.room, CPU)
    assert [len(mask) for _, mask in groups] == [190, 10] and all(mask.all() for _, mask in groups)
    assert [mask.shape for _, mask in buffer.sample(32, buffer.room, torch.device("meta"))] == [(200, 32)]


def test_sampling_reads_only_the_windows_that_it_draws():
    """Any scan would fault in, or copy, some of these 10 billion rows, which all share the memory of one."""
    buffer = filled([[(1, True)]], 1, window=1, burn_in=0)
    buffer.size = buffer.ends[0] = 10**10
    buffer.data = {name: x[:, int(name != "length")].expand(1, 10**10, *x.shape[2:]) for name, x in buffer.data.items()}
    assert buffer.sample(4, 1, CPU)[0].mask.sum() == 4


def test_a_saved_replay_holds_only_what_was_filled():
    torch.save(filled([[(5, True)]] * 2, 10, buffer_size=10**6).state_dict(), "replay.pt")
    assert Path("replay.pt").stat().st_size < 10_000


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_loop_stores_each_observation_once(script, train, spy, ending, num_envs):
    adds, flags = spy(sacd.SequenceReplay, "add"), counter(script, ending=ending, rewards=[5, -3, 0.5], first_action=-7)
    steps = spy(Counter, "step")
    train(f"{flags} --num-envs {num_envs} --total-timesteps {6 * num_envs}")
    buffer = adds[0][0]
    assert buffer.rows_added == 8 * num_envs
    for lane in range(num_envs):
        rows = {name: x[lane, :8].tolist() for name, x in buffer.data.items()}
        assert rows["observation"] == [[episode, t] for episode in (1, 2) for t in range(4)]  # its array is reused
        assert rows["reward"] == [0, 5, -3, 0.5] * 2
        assert rows["terminated"] == [False, False, False, ending == "terminated"] * 2
        taken = [action + 7 for _, action in steps[lane::num_envs]]
        assert rows["action"] == [-1, *taken[:3], -1, *taken[3:]]
