"""The steps of a conventional Triton deployment, as such things are usually written."""

import io
import json
import sys

import numpy as np
import triton_python_backend_utils as backend
from PIL import Image

HEIGHT, WIDTH = 253, 349
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def to_tensor(file):
    if file[128:132] == b"DICM":
        from benchmarks.plain_reading import with_pydicom_and_scipy

        canvas = Image.fromarray(with_pydicom_and_scipy(file)).convert("RGB")
    else:
        picture = Image.open(io.BytesIO(file)).convert("RGB")
        scale = min(HEIGHT / picture.height, WIDTH / picture.width)
        size = round(picture.width * scale), round(picture.height * scale)
        canvas = Image.new("RGB", (WIDTH, HEIGHT), (117, 117, 117))
        canvas.paste(
            picture.resize(size, Image.Resampling.BILINEAR),
            ((WIDTH - size[0]) // 2, (HEIGHT - size[1]) // 2),
        )
    return ((np.asarray(canvas, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)


def preprocess(files):
    return np.ascontiguousarray(np.stack([to_tensor(file) for file in files[:, 0]]))


def combine(*logits):
    weights = np.exp(np.stack(logits))
    return (weights / weights.sum(-1, keepdims=True)).mean(0)


def network(path, runtime, threads, precision):
    if runtime == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(threads)
        options.add_free_dimension_override_by_name("batch", 1)
        session = onnxruntime.InferenceSession(path, options)
        return lambda rgb: session.run(None, {"RGB": rgb})[0]
    sys.modules["openvino_telemetry"] = None
    import openvino

    model = openvino.Core().read_model(path)
    model.reshape([1, 3, HEIGHT, WIDTH])
    config = {
        "INFERENCE_NUM_THREADS": int(threads),
        "INFERENCE_PRECISION_HINT": precision,
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(model, "CPU", config).create_infer_request()
    return lambda rgb: request.infer([rgb], share_inputs=True)[0]


class TritonPythonModel:
    def initialize(self, arguments):
        self.config = json.loads(arguments["model_config"])
        settings = {key: value["string_value"] for key, value in self.config["parameters"].items()}
        self.step = (
            network(**settings)
            if settings
            else {"preprocess": preprocess, "combine": combine}[self.config["name"]]
        )

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        inputs = [
            backend.get_input_tensor_by_name(request, each["name"]).as_numpy()
            for each in self.config["input"]
        ]
        return backend.InferenceResponse(
            [backend.Tensor(self.config["output"][0]["name"], self.step(*inputs))]
        )
