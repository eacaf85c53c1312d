"""One network on its engine. Requests that Triton batched run as one batch."""

import os

import numpy as np
from numpy.typing import NDArray

from covidnets import engines
from covidnets.errors import OverloadedError, RefusedError
from covidnets.protocol import NO_VALUE
from covidnets.server.cores import share_cores
from covidnets.server.steps.base import (
    PythonModel,
    Request,
    Response,
    failure,
    optional_input,
    required_input,
    success,
)


class RunNetwork(PythonModel):
    def start(self, arguments: dict[str, str]) -> None:
        if arguments["model_instance_kind"] == "GPU":
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            index = arguments["model_instance_device_id"]
            os.environ["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[int(index)] if visible else index
            )
        threads = share_cores(self.model).threads
        self.engine = engines.load_member(self.version, arguments["model_name"], threads)

    def execute(self, requests: list[Request]) -> list[Response | None]:
        responses: list[Response | None] = [None] * len(requests)
        wanted, kept = [], {}
        for index, request in enumerate(requests):
            try:
                self.admit(request, behind=len(requests) - index - 1)
                canvases = required_input(request, engines.INPUT, *self.model.canvas)
            except (RefusedError, OverloadedError) as refusal:
                responses[index] = failure(refusal)
                continue
            skip = optional_input(request, "SKIP")
            kept[index] = np.ones(len(canvases), bool) if skip is None else skip[:, 0] == 0
            wanted.append(canvases[kept[index]])
        if wanted:
            with self.jobs.working_on(rows=sum(map(len, wanted))):
                outputs = self.engine.run(np.concatenate(wanted)).tensors
            start = 0
            for index, keep in kept.items():
                responses[index] = success(
                    {name: _spread(rows[start:], keep) for name, rows in outputs.items()}
                )
                start += keep.sum()
        return responses


def _spread(rows: NDArray[np.float32], keep: NDArray[np.bool_]) -> NDArray[np.float32]:
    """The first of the rows, with a gap for each canvas that was skipped."""
    spread = np.full((len(keep), *rows.shape[1:]), NO_VALUE, np.float32)
    spread[keep] = rows[: keep.sum()]
    return spread
