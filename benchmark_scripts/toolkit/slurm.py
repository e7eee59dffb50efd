"""Jobs as a Slurm array, through submitit."""

import hashlib
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import cloudpickle
import submitit

from toolkit.job import Job

POLL_SECONDS = 10


def run_on_slurm(jobs: list[Job], out: Path, options: dict[str, Any]) -> None:
    """Waits with squeue, which also works on a cluster that keeps no accounts."""
    if not shutil.which("sbatch"):
        sys.exit("error: --slurm needs Slurm, and there is no sbatch on the PATH")
    if "%" in str(out.resolve()):
        sys.exit(f"error: Slurm would read the % in {out.resolve()} as a pattern; choose another --out")
    name = f"sweep-{hashlib.sha256(bytes(out.resolve())).hexdigest()[:10]}"

    def squeue() -> subprocess.CompletedProcess[str]:
        return subprocess.run(["squeue", "--noheader", "--name", name], capture_output=True, text=True)

    def wait() -> None:
        print(f"Waiting for Slurm. Ctrl-C leaves the jobs running; `scancel --name {name}` stops them.", flush=True)
        while (answer := squeue()).stdout or answer.returncode:  # a busy controller may fail to answer
            time.sleep(POLL_SECONDS)

    if (answer := squeue()).returncode:
        sys.exit(f"error: Slurm does not answer: {answer.stderr.strip()}")
    if answer.stdout:  # from an earlier call
        wait()
    if jobs := [job for job in jobs if not job.finished]:
        cloudpickle.register_pickle_by_value(sys.modules[Job.__module__])
        cores = jobs[0].cores
        srun = [f"--cpus-per-task={cores}", *options.get("srun_args", [])]  # 22.05 to 23.02 do not take it from sbatch
        executor = submitit.SlurmExecutor(out / ".submitit", max_num_timeout=1000)
        executor.update_parameters(**{"time": 240} | options, job_name=name, cpus_per_task=cores)
        executor.update_parameters(srun_args=srun)
        try:
            executor.submit_array(jobs)
        except submitit.core.utils.FailedJobError as error:
            sys.exit(f"error: Slurm refused the jobs: {' '.join(str(error).split())}")
        wait()
