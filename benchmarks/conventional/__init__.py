"""Pillow or pydicom to a float RGB tensor, then the faster peer per network, in the same Triton."""

import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from covidnets.server.binary import find_triton
from covidnets.server.cores import available_cores
from covidnets.server.scratch import scratch_path
from tests.servers import free_ports, http, wait_until

TENSORS = {"IMAGE": ("STRING", [1]), "RGB": ("FP32", [3, 253, 349])}


def _config(name, inputs, output):
    lines = [f'name: "{name}" max_batch_size: 1']
    for kind, tensor in [*(("input", each) for each in inputs), ("output", output)]:
        data_type, dims = TENSORS.get(tensor, ("FP32", [3]))
        lines.append(f'{kind} {{ name: "{tensor}" data_type: TYPE_{data_type} dims: {dims} }}')
    return lines


def _write(models, name, lines):
    (models / name / "1").mkdir(parents=True)
    (models / name / "config.pbtxt").write_text("\n".join(lines))
    shutil.copy(Path(__file__).with_name("model.py"), models / name / "1")


@contextmanager
def conventional_server(folder, networks):
    """`networks` maps each name to its path, runtime, threads and precision."""
    steps = {
        "preprocess": (["IMAGE"], "RGB"),
        **{name: (["RGB"], name) for name in networks},
        "combine": (list(networks), "PROBABILITIES"),
    }
    ensemble = [
        *_config("covidnets", ["IMAGE"], "PROBABILITIES"),
        'platform: "ensemble" ensemble_scheduling {',
    ]
    for name, (inputs, output) in steps.items():
        count = max(1, available_cores() // 8) if name == "preprocess" else 1
        lines = [
            *_config(name, inputs, output),
            f'backend: "python" instance_group {{ kind: KIND_CPU count: {count} }}',
        ]
        for key, value in networks.get(name, {}).items():
            lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
        _write(folder / "models", name, lines)
        maps = [f'input_map {{ key: "{each}" value: "{each}" }}' for each in inputs]
        maps.append(f'output_map {{ key: "{output}" value: "{output}" }}')
        ensemble.append(f'step {{ model_name: "{name}" model_version: 1 {" ".join(maps)} }}')
    _write(folder / "models", "covidnets", [*ensemble, "}"])

    triton, ports = find_triton(), free_ports(3)
    command = [
        triton.executable,
        f"--model-repository={folder}/models",
        f"--backend-directory={triton.backends(folder)}",
    ]
    command += ["--disable-auto-complete-config", "--log-info=false", "--exit-timeout-secs=1"]
    prefix = scratch_path().name
    command.append(f"--backend-config=python,shm-region-prefix-name={prefix}")
    environment = triton.environment() | {"PYTHONPATH": str(Path(__file__).parents[2])}
    for name, port in zip(("grpc", "http", "metrics"), ports, strict=True):
        command += [f"--{name}-address=127.0.0.1", f"--{name}-port={port}"]
    with subprocess.Popen(command, env=environment) as process:
        try:
            wait_until(lambda: http(ports[1], "/v2/health/ready")[0] == 200 or process.poll())
            assert process.poll() is None
            yield SimpleNamespace(url=f"127.0.0.1:{ports[0]}", http_port=ports[1])
        finally:
            process.terminate()
            process.wait()
            for region in Path("/dev/shm").glob(f"{prefix}*"):
                region.unlink()
