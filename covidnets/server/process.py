"""One run of Triton, which leaves nothing behind however its owner ends."""

import logging
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import IO

import psutil

from covidnets.engine_kinds import ENGINES
from covidnets.repository import Version
from covidnets.server.binary import Triton
from covidnets.server.scratch import VARIABLE
from covidnets.server.stage import PUBLIC_MODELS, Stage, steps_of

log = logging.getLogger(__name__)

# Triton asks for a TCP option on its Unix sockets, and looks for a GPU that it was not given.
_HARMLESS = re.compile(rb"NODELAY|Signal \(15\) received")
_HARMLESS_ON_A_CPU = re.compile(rb"CUDA|CudaDriver|pinned")

# Reads a process group, and cleans up at the next line or when its owner's end of the pipe closes,
# which is the only notice that SIGKILL gives. Killed backends do not free their shared memory.
_JANITOR = """
trap '' HUP INT TERM
read group; read _
[ -z "$group" ] || kill -s KILL -- "-$group"
rm -rf -- "$1" /dev/shm/"${1##*/}"*
"""


class TritonProcess:
    def __init__(
        self,
        triton: Triton,
        version: Version,
        options: Sequence[str],
        scratch: Path,
    ) -> None:
        scratch.mkdir(0o700)
        self._janitor = subprocess.Popen(
            ["sh", "-c", _JANITOR, "covidnets-janitor", scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            bufsize=0,
        )
        assert self._janitor.stdin is not None
        self.stage = Stage(scratch)
        for name in (*steps_of(version), *PUBLIC_MODELS):
            self.stage.offer(name, [version])
        gpu = ENGINES[version.model.engine].gpu
        self.server = psutil.Popen(
            [
                triton.executable,
                f"--model-repository={self.stage.models}",
                f"--backend-directory={triton.backends(scratch)}",
                f"--backend-config=python,shm-region-prefix-name={scratch.name}",
                "--disable-auto-complete-config",
                "--log-info=false",
                "--exit-timeout-secs=2",
                *([] if gpu else ["--allow-gpu-metrics=false", "--pinned-memory-pool-byte-size=0"]),
                *options,
            ],
            env=triton.environment()
            | {VARIABLE: str(scratch)}
            | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C is for the owner, who stops Triton in the right order.
            start_new_session=True,
        )
        self._janitor.stdin.write(b"%d\n" % self.server.pid)
        self._relay = Thread(target=_relay, args=[self.server.stdout, gpu], daemon=True)
        self._relay.start()

    def backends(self) -> list[psutil.Process]:
        """The processes that run Python models, dead ones included until Triton reaps them."""
        try:
            return self.server.children()
        except psutil.NoSuchProcess:
            return []

    def stop(self, grace: float = 0) -> None:
        if self._janitor.returncode is not None:
            return
        if grace:
            with suppress(psutil.Error):
                self.server.terminate()
                self.server.wait(grace)
        self._janitor.communicate(b"\n")
        with suppress(psutil.NoSuchProcess):
            self.server.kill()
        self.server.wait()
        self._relay.join(1)


def _relay(output: IO[bytes], gpu: bool) -> None:
    with output:
        for line in output:
            if not _HARMLESS.search(line) and (gpu or not _HARMLESS_ON_A_CPU.search(line)):
                log.warning("Triton: %s", line.decode(errors="replace").rstrip())
