"""A sweep on a real one-node Slurm. It skips without root and Debian's slurm-wlm and munge."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
import sweep
from helpers import ROOT, STAND_IN, checkpoint, column, start_tool, wait_until
from toolkit.job import read_result

DAEMONS = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd", "munged")]
pytestmark = pytest.mark.skipif(not all(DAEMONS) or os.geteuid() != 0, reason="needs root, slurm-wlm and munge")


def slurm(command):
    return subprocess.run(command.split(), capture_output=True, text=True).stdout.strip()


@pytest.fixture
def cluster(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [str(server.getsockname()[1]) for server in (first, second)]
    with tempfile.TemporaryDirectory() as folder, open("slurm.log", "w") as log:  # a socket's path must be short
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        daemons = subprocess.Popen([ROOT / "tests/tools/one_node_slurm.sh", folder, *ports], stdout=log, stderr=log)
        try:
            wait_until(Path(folder, "slurmd.pid").exists, 30)
            wait_until(lambda: slurm("sinfo --noheader --partition main --format %t") == "idle", 30)
            yield
        finally:
            slurm("scancel --me")
            daemons.terminate()
            daemons.wait(60)


def test_a_job_gets_all_of_its_cores(cluster, monkeypatch):
    monkeypatch.setattr("toolkit.slurm.POLL_SECONDS", 0.5)
    Path("x.toml").write_text(f"cores = 2\n[[runs]]\nscript = '{STAND_IN}'\ntasks = ['T']\n")
    sweep.sweep(Path("x.toml"), Path("my out"), slurm=True)
    assert len(read_result(Path("my out/stand_in/T/seed1"))["cpus"]) == 2


def test_an_array_saves_at_its_time_limit_and_at_a_preemption_and_resumes(cluster):
    run, log = Path("out/real/toy_envs_Gated-v0/seed1"), Path("out/real/toy_envs_Gated-v0/seed1.log")
    flags = "--preset classic --hidden-sizes 8 --total-timesteps 2000 --eval-episodes 0 --learning-starts 10"
    text = f"[[runs]]\nname = 'real'\nscript = 'dqn_atari'\ntasks = ['toy_envs:Gated-v0']\nflags = '{flags}'\n"
    text += f"[[runs]]\nname = 'broken'\nscript = '{STAND_IN}'\ntasks = ['T']\nflags = '--score -1'\n"
    Path("x.toml").write_text(text + "[slurm]\ntime = 30\npartition = 'main'")
    Path("bad.toml").write_text(text + "[slurm]\npartition = 'nowhere'")
    with pytest.raises(SystemExit, match=r"Slurm refused.*partition"):
        sweep.sweep(Path("bad.toml"), Path("out"), slurm=True)

    def training_since(step):
        return (run / "episodes.csv").exists() and (run / "episodes.csv").read_text().count("\n") > step // 3 + 5

    def saved_and_requeued(job):
        """Slurm restarts the job once its old credential has expired. Any sooner, and the node may refuse it."""
        wait_until(lambda: slurm(f"squeue --noheader --jobs {job} --format %t") == "PD")
        assert (run / "replay.pt").exists()
        return checkpoint(run)["counters"]["step"]

    with start_tool("sweep", "x.toml --out out --slurm") as process:
        try:
            wait_until(lambda: training_since(0))
            job = slurm("squeue --noheader --format %F").split()[0] + "_0"
            slurm(f"scancel --signal USR2 {job}")  # what Slurm sends shortly before the time limit
            first = saved_and_requeued(job)
            wait_until(lambda: training_since(first))
            slurm("sbatch --partition urgent --cpus-per-task 2 --wrap true")
            second = saved_and_requeued(job)
            Path("gate").touch()
            output = process.communicate(timeout=120)[0]
        finally:
            process.kill()
    assert 0 < first < second < read_result(run)["steps"] == 2000
    assert log.read_text().count("Saved at step") == 2 and "No saved replay" not in log.read_text()
    steps = column(run, "episodes", "step")
    assert steps == sorted(set(steps))
    assert process.returncode == 1 and "broken/T/seed1.log" in output and "1 of 2 runs failed" in output
