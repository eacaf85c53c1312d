"""The chunking and buffering that both GPU engines use."""

import numpy as np
import pytest

from covidnets.engines.cuda import CudaEngine, Lane
from covidnets.errors import EngineError

SHAPES = [(3, 4), (2,), (4,), (1, 3, 4)]
pytestmark = pytest.mark.usefixtures("pretend_gpu")


def engine_of(graph_batches, seen):
    def network(canvases, logits, features, maps):
        seen.append(len(canvases))
        logits[:], features[:], maps[:] = canvases[:, 0, :2], canvases[:, 1], canvases[:, None]

    return CudaEngine(lambda: Lane(network, SHAPES, 4, graph_batches))


@pytest.mark.parametrize("graph_batches", [(), (1, 4)], ids=["enqueued", "replayed"])
def test_each_row_gets_its_own_outputs_at_any_batch_size(graph_batches):
    engine, rng = engine_of(graph_batches, []), np.random.default_rng(0)
    batches = [rng.integers(0, 256, (size, 4, 3), np.uint8) for size in (17, 0, 1, 4, 5, 3, 8, 9)]
    # Not contiguous, and compared only at the end: a result must not be a view of a lane's buffer.
    batches = [canvases.transpose(0, 2, 1) for canvases in batches]
    for canvases, outputs in zip(batches, list(map(engine.run, batches)), strict=True):
        wanted = canvases[:, 0, :2], canvases[:, 1], canvases[:, None]
        for found, right in zip(outputs, wanted, strict=True):
            np.testing.assert_array_equal(found, right.astype(np.float32), strict=True)


@pytest.mark.parametrize(("graph_batches", "wanted"), [((), [4, 4, 2]), ((1, 3, 4), [4, 4, 3])])
def test_a_chunk_takes_the_smallest_graph_that_holds_it(graph_batches, wanted):
    seen = []
    engine_of(graph_batches, seen).run(np.zeros((10, 3, 4), np.uint8))
    assert seen == wanted


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 4, 3), np.uint8), ((3, 4), np.uint8), ((1, 3, 4), np.float32)]
)
def test_other_canvases_are_refused(shape, dtype):
    with pytest.raises(EngineError, match=r"uint8 canvases of shape \(3, 4\)"):
        engine_of((), []).run(np.zeros(shape, dtype))


def test_a_cuda_failure_is_an_engine_error():
    def network(*tensors):
        raise RuntimeError("CUDA error: unspecified launch failure")

    with pytest.raises(EngineError, match="launch failure"):
        CudaEngine(lambda: Lane(network, SHAPES, 4)).run(np.zeros((1, 3, 4), np.uint8))
