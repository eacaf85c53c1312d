"""The runtimes that the fused CPU engine races, each ready to run one network in one setting."""

import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import onnxruntime
import torch

from covidnets.networks.architectures import normalise

# Importing OpenVINO reports home, unless its telemetry package cannot be imported.
sys.modules["openvino_telemetry"] = None
import openvino  # noqa: E402

onnxruntime.disable_telemetry_events()
VERSIONS = ", ".join(f"{name} {version(name)}" for name in ("openvino", "nncf", "onnxruntime"))

PLAIN_INPUT, PLAIN_OUTPUT = "RGB", "LOGITS"


@dataclass(frozen=True)
class Setting:
    streams: int  # calls in flight
    threads: int  # for each stream
    batch: int
    precision: str | None = None  # None is the runtime's own


@dataclass(frozen=True)
class Runner:
    prepare: Callable  # canvases to the runtime's input, which is not timed
    logits: Callable


class _Plain(torch.nn.Module):
    """A network as it is usually deployed: normalised float RGB in, logits out."""

    def __init__(self, network):
        super().__init__()
        self.trunk, self.classifier = network.trunk, network.classifier

    def forward(self, rgb):
        pooled = torch.nn.functional.adaptive_avg_pool2d(self.trunk(rgb), 1)
        return self.classifier(torch.flatten(pooled, 1))


def plain_onnx(network, canvas, path: Path) -> None:
    """What torch.onnx.export makes of the network: RGB [batch, 3, height, width] to LOGITS."""
    with warnings.catch_warnings():
        # The newer exporter needs a further package and takes many times as long.
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            _Plain(network).eval(),
            (torch.zeros(1, 3, canvas.height, canvas.width),),
            path,
            input_names=[PLAIN_INPUT],
            output_names=[PLAIN_OUTPUT],
            dynamic_axes={PLAIN_INPUT: {0: "batch"}, PLAIN_OUTPUT: {0: "batch"}},
            dynamo=False,
        )


def rgb(canvases):
    return normalise(torch.from_numpy(canvases)).contiguous().numpy()


def quantise(plain, canvases, path):
    """NNCF's default quantisation to INT8, calibrated on these canvases."""
    import nncf  # slow, and only the race needs it

    model = openvino.Core().read_model(plain)
    data = nncf.Dataset(canvases, lambda canvas: rgb(canvas[None]))
    quantised = nncf.quantize(model, data, subset_size=len(canvases))
    openvino.save_model(quantised, path, compress_to_fp16=False)


def openvino_precisions():
    """FP32, and the narrower floats that this processor computes in."""
    offered = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ["f32"] + [name for key, name in [("BF16", "bf16"), ("FP16", "f16")] if key in offered]


def openvino_runner(path, setting, prepare, pinned=True):
    core = openvino.Core()
    model = core.read_model(path)
    # Fixed shapes let it choose its fastest kernels.
    model.reshape([setting.batch, *list(model.input().partial_shape)[1:]])
    config = {
        "PERFORMANCE_HINT": "LATENCY" if setting.streams == 1 else "THROUGHPUT",
        "NUM_STREAMS": setting.streams,
        "INFERENCE_NUM_THREADS": setting.streams * setting.threads,
        "INFERENCE_PRECISION_HINT": setting.precision,
        "ENABLE_CPU_PINNING": pinned,
    }
    compiled = core.compile_model(model, "CPU", config)
    local = threading.local()

    def logits(inputs):
        if not hasattr(local, "request"):
            local.request = compiled.create_infer_request()
        return local.request.infer([inputs], share_inputs=True)[PLAIN_OUTPUT]

    return Runner(prepare, logits)


def onnxruntime_runner(path, setting, prepare):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setting.threads
    options.add_free_dimension_override_by_name("batch", setting.batch)
    # Its threads spin within a run, but must not take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return Runner(prepare, lambda inputs: session.run([PLAIN_OUTPUT], {name: inputs})[0])
