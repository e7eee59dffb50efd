"""Short runs on `cuda` that between them take every branch that a CUDA graph can hold."""

from helpers import off_policy, tiny, tiny_atari, without_memory

FRAMES = "--env-id BreakoutNoFrameskip-v4"
MASKS = """--env-id control_tasks:Schedule-v0 --env-kwargs '{"strict": false}'"""  # the meta device only picks 0
EXTRAS = f"{FRAMES} --frame-size 24 --layer-norm --center-frames --anneal-lr"
DQNS = f"{EXTRAS} --num-envs 2 --double --dueling --n-step 3 --gradient-steps 2"
KL = "--target-kl 1 --update-epochs 2"
VARIANTS = {
    "dqn_atari": {
        "plain": "--no-huber --max-grad-norm None",
        "extras": f"{DQNS} --prioritized --huber --max-grad-norm 1",
    },
    "qrdqn_atari": {"plain": f"--kappa 0 {MASKS}", "extras": DQNS},
    "speedrun_atari": {"plain": f"{FRAMES} --n-step 2"},
    "ppo_atari": {"plain": "--no-norm-adv --num-steps 5 --num-minibatches 2", "extras": f"{EXTRAS} {KL}"},
    "ppo_control": {
        "plain": "--num-steps 5 --num-minibatches 2",
        "masks": f"{MASKS} --no-norm-adv --no-normalize-obs --no-normalize-reward {KL}",
    },
    "ddpg_continuous": {"plain": "", "extras": "--normalize-obs --layer-norm --num-envs 2 --train-frequency 3"},
    "sacd_rnn_pomdp": {
        "plain": "--env-id toy_envs:Nested-v0 --window 5",
        "extras": """--preset fast --env-id DelayedCatch --env-kwargs '{"runs": 1}' --memory gru --window 4""",
        "none": f"{MASKS} --alpha 0.1 --huber 1",
    },
}
CASES = [(script, variant) for script, variants in VARIANTS.items() for variant in variants]


def flags(script, variant="plain"):
    """The replay wraps around, and the target is copied, after the graphs have been captured."""
    own = VARIANTS[script.__name__][variant]
    common = "--device cuda --total-timesteps 60 --log-frequency 30" + " --buffer-size 40" * off_policy(script)
    common += " --target-network-frequency 14" * hasattr(script.Args, "target_network_frequency")
    base = (tiny_atari if FRAMES in own else tiny)(script)
    return f"{without_memory(base) if variant == 'none' else base} {common} {own}"
