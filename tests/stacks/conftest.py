import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest


@pytest.fixture(scope="session")
def torchrun():
    """A function that runs a script in two CPU processes on loopback, and returns their stdout."""

    def run_script(script, *arguments):
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--local-addr=127.0.0.1",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0",
            script,
            *arguments,
        ]
        environment = (
            os.environ
            | {
                "CUDA_VISIBLE_DEVICES": "",
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
                "PYTHONFAULTHANDLER": "1",  # A worker that aborts prints its traceback.
                "OMP_NUM_THREADS": "1",
                "PYTHONPATH": os.pathsep.join([*map(str, Path(__file__).parents[1:3]), *sys.path]),
            }
        )
        with subprocess.Popen(command, env=environment, stdout=PIPE, stderr=PIPE, text=True) as process:
            try:
                stdout, stderr = process.communicate(timeout=600)
            finally:
                process.terminate()  # Unlike SIGKILL, SIGTERM lets torchrun stop its workers.
        assert process.returncode == 0, stderr
        return stdout

    return run_script
