"""Check the tests: plant classic faults in a copy of the scripts, one at a time, and see that a test fails for each.

python tests/plant_faults.py            every fault
python tests/plant_faults.py epsilon    those with that word in their name
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from helpers import ROOT


class Fault(NamedTuple):
    name: str
    scripts: str  # each gets the fault in turn; those joined by + get it together, in a definition that they share
    right: str  # occurs once in each of them
    wrong: str
    test: str  # a part of the name of the test that must fail


ATARI, DQNS = "dqn_atari qrdqn_atari ppo_atari", "dqn_atari qrdqn_atari"
ALL_ATARI, BOTH_DQNS = ATARI.replace(" ", "+"), DQNS.replace(" ", "+")
PPO, DDPG, SAC, SPEEDRUN = "ppo_atari", "ddpg_continuous", "sacd_rnn_pomdp", "speedrun_atari"
CONTROL = "ppo_control"
# fmt: off
FAULTS = [
    Fault("pixels scaled twice", ALL_ATARI,
          ".mul_(self.scale)", ".mul_(self.scale / 255)", "white_reaches"),
    Fault("a clipped score in the log", ALL_ATARI,
          "self.scores + reward", "self.scores + np.sign(reward)", "the_log_gets_the_true_score"),
    Fault("a lost life ignored", ALL_ATARI,
          "terminated | lost_life", "terminated", "breakout_plays_five_lives"),
    Fault("a transition into the next episode", ALL_ATARI,
          'next_obs[i] = info["final_obs"][i].reshape(self.row_shape)', "pass", "only_real_transitions"),
    Fault("a time limit as death", BOTH_DQNS,
          '~data["terminated"][last]', '~(data["terminated"] | data["truncated"])[last]', "first_target_of_a_run"),
    Fault("a time limit as death", PPO,
          "next_value * ~terminated", "next_value * ~(terminated | truncated)", "advantages_where"),
    Fault("a time limit as death", DDPG,
          "next_obs, terminated)", "next_obs, terminated | truncated)", "a_time_limit_bootstraps"),
    Fault("a time limit as death", SAC,
          '{"terminated": terminated}', '{"terminated": ended}', "is_not_death"),
    Fault("n-step returns across an end", BOTH_DQNS,
          "gamma**ahead * within", "gamma**ahead", "every_index_equals"),
    Fault("a flipped quantile sign", "qrdqn_atari",
          "weight = (y - z)", "weight = (z - y)", "worked_example"),
    Fault("a histogram half a bin off", SPEEDRUN,
          "device=values.device) - BINS / 2", "device=values.device) - BINS // 2", "a_histogram_by_hand"),
    Fault("a target never moved", SPEEDRUN,
          "lerp_(weight, self.args.tau)", "lerp_(weight, 0.0)", "the_average_follows_by_tau"),
    Fault("a gap that narrows", SPEEDRUN,
          "targets -= self.args", "targets += self.args", "lowers_a_target_by_its_actions_gap"),
    Fault("a penalty in a game without lives", SPEEDRUN,
          "envs.lives > 0", "envs.lives >= 0", "without_lives_costs_nothing"),
    Fault("a target never copied", DQNS,
          "args.target_network_frequency == 0", "args.target_network_frequency < 0", "periods_ignore"),
    Fault("a target copied the wrong way", DQNS,
          "self.target.load_state_dict(self.online.state_dict())",
          "self.online.load_state_dict(self.target.state_dict())", "until_it_is_copied"),
    Fault("a target never moved", DDPG,
          "parameters()], self.args.tau)", "parameters()], 0.0)", "each_step_moves_only"),
    Fault("a target never moved", SAC,
          "parameters()], self.args.tau)", "parameters()], 0.0)", "the_target_follows_by_tau"),
    Fault("a stuck epsilon", DQNS,
          "envs, epsilon, run.rng", "envs, args.start_e, run.rng", "epsilon_falls_linearly"),
    Fault("a stuck learning rate", f"{ATARI} {SAC}",
          '["lr"].fill_(learning_rate', '["lr"].fill_(args.learning_rate', "the_learning_rate_that_adam_sees"),
    Fault("a refill that counts", f"{DQNS} {DDPG} {SAC}",
          "run.step += len(steps)", "run.step += args.num_envs", "skips_no_update"),
    Fault("a lost serve", f"dqn_atari {SPEEDRUN}",
          "1 + math.ceil(8 *", "1 + math.ceil(0 *", "lose_no_serve"),
    Fault("gradients never cleared", DQNS,
          "self.optimizer.zero_grad()", "pass", "value_updates_in_lockstep"),
    Fault("gradients never cleared", PPO,
          "self.optimizer.zero_grad()", "pass", "ppo_updates_in_lockstep"),
    Fault("gradients never cleared", SAC,
          "self.optimizer.zero_grad()", "pass", "equal_a_slow_loop"),
    Fault("priority weights dropped", "dqn_atari",
          "td_loss(q, targets, weight,", "td_loss(q, targets, None,", "the_loop_weights_each_row"),
    Fault("an ignored mask", SAC,
          "(x * mask).sum()", "x.sum()", "garbage_in_the_padding"),
    Fault("an ignored mask", PPO,
          "(x * batch.chosen).mean() /", "x.mean() /", "forced_rows_train"),
    Fault("advantages across an end", PPO,
          "lam * ~(terminated | truncated)", "lam * ~terminated", "advantages_where"),
    Fault("entropy punished", PPO,
          "- args.ent_coef *", "+ args.ent_coef *", "ppo_updates_in_lockstep"),
    Fault("memory that outlives its episode", SAC,
          'rows["action"][:, None] >= 0', 'rows["action"][:, None] >= -1', "forgets_the_last_episode"),
    Fault("a temperature that runs away", SAC,
          "(entropy.detach() - target)", "(target - entropy.detach())", "the_temperature_moves"),
    Fault("an actor that minimises", DDPG,
          "return -self.online.q(", "return self.online.q(", "real_loop_in_lockstep"),
    Fault("symmetric bounds assumed", DDPG,
          "low + (action.reshape(low.shape) + 1) / 2 * (high - low)", "action.reshape(low.shape) * high",
          "noise_is_scaled_to_the_bounds"),
    Fault("a graph that samples only its first rows", BOTH_DQNS,
          "complete = self.held -", "complete = len(self) -", "the_script_passes"),
    Fault("a graph that samples only its first rows", DDPG,
          "% self.held ", "% len(self) ", "the_script_passes"),
    Fault("a graph that never sees new inputs", "dqn_atari",
          "old.copy_(new)", "None", "a_graph_is_replayed"),
    Fault("a graph whose results are overwritten", "dqn_atari",
          "return tree_map_only(Tensor, torch.clone, result)", "return result", "a_graph_is_replayed"),
    Fault("illegal actions explored", DQNS,
          "envs.obs[:, 0, -count:] + ", "", "no_move_is_illegal"),
    Fault("illegal actions in the target", "dqn_atari",
          "self.target(batch.next_obs)", "self.target(self.target.body.encoder.seen(batch.next_obs))", "best_legal"),
    Fault("an entropy target that counts illegal actions", SAC,
          'rows["legal"][:-1].sum(2).log()', "math.log(self.num_actions)", "entropy_target_counts"),
    Fault("a time limit as death", CONTROL,
          "t.terminated > 0,", "t.terminated + t.truncated > 0,", "three_rollouts_equal"),
    Fault("a sum of rewards across an end", CONTROL,
          "sums[i] * going_on[i]", "sums[i]", "three_rollouts_equal"),
    Fault("a gradient that is not shared", f"{PPO} {CONTROL}",
          "average(self.online, metrics)", "pass", "on_the_joined_batch"),
    Fault("advantages standardised in each process", PPO,
          "whole.advantage, whole.chosen)", "batch.advantage, batch.chosen)", "on_the_joined_batch"),
    Fault("the last agent kept as the best", "dqn_atari",
          '(score, self.step) > (best["eval_mean"], best["counters"]["step"])', "True", "the_best_agent_is_kept"),
    Fault("a finished agent lost to its extension", "dqn_atari",
          'self.keep_if_best(self.result.get("eval_mean"))', "pass", "keeps_the_better_agent"),
    Fault("readings rounded before they are standardised", f"{CONTROL}+{DDPG}",
          'exact = args.normalize_obs and args.device != "mps"', "exact = False", "a_reading_keeps_its_signal"),
    Fault("a constant input that is amplified", f"{CONTROL}+{DDPG}",
          "self.variance.sign() * ", "", "a_reading_keeps"),
    Fault("a mean that starts out of bounds", CONTROL,
          "self.start_within_bounds(margin=1)", "pass", "shuts_out_zero"),
    Fault("a first ratio other than 1", PPO,
          "batch = agent.rescored(batch)", "pass", "first_minibatch_has_no_kl"),
    Fault("an update that the environments wait for", DDPG,
          "run.record_update(update(with_actor))", "run.record_update(update(with_actor)), buffer.held.item()",
          "nothing_waits_between"),
    Fault("a wrapper left out on Atari", ALL_ATARI,
          'not str(env).startswith(f"<FrameStackObservation{stock}") or ', "", "in_or_around_make_env"),
    Fault("evaluation in training's mode", "dqn_atari",
          "networks_of(agent).eval()", "pass", "run_in_eval_mode"),
    Fault("long windows drawn more often", SAC,
          " / length.clamp(min=1)", " / 1", "every_step_is_equally_likely"),
]
# fmt: on


def catchers(fault):
    """The ids of the tests whose names hold `fault.test`."""
    pattern, files = (
        re.compile(rf"^def (test_\w*{fault.test}\w*)", re.MULTILINE),
        sorted(ROOT.glob("tests/*/test_*.py")),
    )
    return [f"{file.relative_to(ROOT)}::{name}" for file in files for name in pattern.findall(file.read_text())]


def first_failure(copy, tests):
    """pytest's line for the first of `tests` that fails, or None."""
    shutil.rmtree(copy / "algos/__pycache__", ignore_errors=True)  # an edit of the same size and second goes unnoticed
    command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", "-rf", *tests]
    done = subprocess.run(command, cwd=copy, capture_output=True, text=True, env=os.environ | {"COLUMNS": "200"})
    failures = [line.removeprefix("FAILED ") for line in done.stdout.splitlines() if line.startswith("FAILED ")]
    if done.returncode and not failures:
        sys.exit(f"error: pytest could not run {tests}:\n{done.stdout}{done.stderr}")
    return failures[0] if failures else None


def count_missed(faults):
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name in ("algos", "benchmark_scripts", "docs", "tests"):
            shutil.copytree(ROOT / name, copy / name)
        if failure := first_failure(copy, sorted({test for fault in faults for test in catchers(fault)})):
            sys.exit(f"error: a test fails without any fault: {failure}")
        for fault in faults:
            for group in fault.scripts.split():
                for script in group.split("+"):
                    path = copy / "algos" / f"{script}.py"
                    path.write_text(path.read_text().replace(fault.right, fault.wrong))
                failure = first_failure(copy, catchers(fault))
                shutil.copytree(ROOT / "algos", copy / "algos", dirs_exist_ok=True)
                print(f"{fault.name}, {group}: {failure or 'MISSED'}", flush=True)
                missed += failure is None
    return missed


if __name__ == "__main__":
    chosen = [fault for fault in FAULTS if " ".join(sys.argv[1:]) in fault.name]
    if not chosen:
        sys.exit("error: no fault has that in its name")
    sys.exit(count_missed(chosen) > 0)
