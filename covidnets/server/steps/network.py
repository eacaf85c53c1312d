"""One network on its engine. Requests that Triton batched run as one batch."""

import os
from typing import Any

import numpy as np

from covidnets import engines
from covidnets.errors import RefusedError
from covidnets.imaging.canvas import Grey
from covidnets.protocol import NO_VALUE
from covidnets.server.cores import share_cores
from covidnets.server.steps.base import (
    Request,
    Step,
    Tensors,
    optional_input,
    required_input,
    respond,
)


class Network(Step):
    def start(self, arguments: dict[str, str]) -> None:
        if arguments["model_instance_kind"] == "GPU":
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            index = arguments["model_instance_device_id"]
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[int(index)] if visible else index
            )
        threads = share_cores(self.model).threads
        self.engine = engines.load_member(self.version, arguments["model_name"], threads)

    def execute(self, requests: list[Request]) -> list[Any]:
        wanted = []
        for request in requests:
            try:
                canvases, keep = self._rows(request)
                wanted.append(canvases[keep])
            except RefusedError:
                continue  # Refused again below, where it gets its response.
        outputs = self.engine.run(np.concatenate(wanted)).tensors if wanted else {}

        def take_own_rows(request: Request) -> Tensors:
            _, keep = self._rows(request)
            tensors = {}
            for name, left in outputs.items():
                own, outputs[name] = np.split(left, [keep.sum()])
                tensors[name] = np.full((len(keep), *own.shape[1:]), NO_VALUE, np.float32)
                tensors[name][keep] = own
            return tensors

        return [respond(take_own_rows, request) for request in requests]

    def _rows(self, request: Request) -> tuple[Grey, np.typing.NDArray[np.bool_]]:
        canvases = required_input(request, engines.INPUT, *self.model.canvas)
        skip = optional_input(request, "SKIP")
        return canvases, np.ones(len(canvases), bool) if skip is None else skip[:, 0] == 0
