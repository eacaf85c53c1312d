"""Tests, tunes and benchmarks this GPU, and leaves one results file: python -m benchmarks.gpu.

Each part is a process of its own, so a crash in a driver or a compiler costs only that part.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from covidnets.files import write_atomically
from covidnets.text import markdown

ROOT = Path(__file__).parents[2]


class Part(NamedTuple):
    name: str
    arguments: list[str]  # Python's
    minutes: float  # only a bound on hanging


def _pytest(arguments):
    return ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--color=no", *arguments.split()]


# What is most wanted comes first, since a borrowed GPU may not last.
PARTS = [
    Part("machine", ["-m", "benchmarks.gpu.machine"], 5),
    Part("tests", _pytest("tests/gpu -m gpu"), 60),
    Part("tuning", ["-m", "benchmarks.gpu.tune"], 120),
    Part("tuned tests", [*_pytest("tests/gpu -m gpu -k"), "not tensorrt"], 30),
    Part("speed", [*_pytest("benchmarks/gpu/test_speed.py -k"), "not compile"], 60),
    Part("server", _pytest("benchmarks/gpu/test_server.py"), 30),
    Part("training", _pytest("benchmarks/gpu/test_training.py"), 60),
    # With the fused engine again, so that the ratio comes from one run.
    Part(
        "torch.compile",
        [*_pytest("benchmarks/gpu/test_speed.py -k"), "race and (compile or fused)"],
        120,
    ),
]


def run(parts, path):
    """Whether every part passed. The file is rewritten as each part begins and ends."""
    outcomes, logs = {part.name: "not run" for part in parts}, []

    def save():
        table = markdown([["part", "outcome"], *map(list, outcomes.items())])
        write_atomically(path, "\n".join(["# covidnets on a GPU\n", table, *logs]))

    for part in parts:
        print(f"{part.name}: ", end="", flush=True)
        outcomes[part.name] = "interrupted"
        save()
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                outcomes[part.name] = _outcome(part, output)
            finally:
                output.seek(0)
                logs.append(f"## {part.name}\n\n```\n{output.read()}```\n")
                save()
        print(outcomes[part.name])
    return set(outcomes.values()) == {"passed"}


def _outcome(part, output):
    command = [sys.executable, "-u", *part.arguments]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=output, stderr=output, process_group=0
    ) as child:
        try:
            status = child.wait(60 * part.minutes)
        except subprocess.TimeoutExpired:
            return "stopped at its time limit"
        finally:
            # With whatever it started, which would keep the GPU's memory from the next part.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    if status:
        return f"failed with status {status}"
    output.seek(0)
    # pytest also succeeds when it has run nothing.
    return "skipped" if re.search(r"^\d+ skipped", output.read(), re.MULTILINE) else "passed"


if __name__ == "__main__":
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-results.md")
    parser.add_argument(
        "--without", nargs="+", choices=names, default=[], metavar="PART", help=", ".join(names)
    )
    options = parser.parse_args()
    passed = run([part for part in PARTS if part.name not in options.without], options.output)
    print(f"The results are in {options.output}")
    sys.exit(not passed)
