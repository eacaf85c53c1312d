"""A damaged engine file gets an EngineError, and never reaches C++."""

import json
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from covidnets.engines.cpu_memory import place
from covidnets.engines.cpu_network import PackedNetwork
from covidnets.engines.fused_cpu import FusedCpu, load
from covidnets.errors import EngineError, ExportError
from covidnets.export.fused_cpu import lower
from tests.kernels.plans import Builder, canvases_for

seeded = settings(max_examples=300, derandomize=True, deadline=None)


def every_kind_of_step():
    builder = Builder(6, 7)
    builder.conv(32, 3).conv(32, residual=builder.last).conv(32, activated=True, pool=True)
    return builder.conv(32, 3, 2).plan()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("engine") / "whole"
    lower(every_kind_of_step()).save(path)
    return path


def rewritten(whole, change_layout=None, change_parameters=None, **metadata):
    """A changed copy whose checksum fits, so that the checks behind the checksum are reached."""
    with safe_open(whole, "np") as file:
        metadata, parameters = file.metadata() | metadata, file.get_tensor("parameters")
    if change_layout:
        change_layout(layout := json.loads(metadata["layout"]))
        metadata["layout"] = json.dumps(layout)
    if change_parameters:
        parameters = change_parameters(parameters)
    metadata["crc32"] = str(zlib.crc32(metadata["layout"].encode() + parameters.tobytes()))
    save_file({"parameters": parameters}, path := whole.with_name("changed"), metadata)
    return path


def test_a_file_gives_what_its_program_gave(whole):
    plan = every_kind_of_step()
    expected = FusedCpu(lower(plan), 1).run(canvases_for(plan))
    for path in (whole, rewritten(whole)):
        np.testing.assert_array_equal(load(path, 1).run(canvases_for(plan)).maps, expected.maps)


def test_missing_file(tmp_path):
    with pytest.raises(EngineError, match="cannot read"):
        load(tmp_path / "missing", 1)


def test_other_format(whole):
    with pytest.raises(EngineError, match="another release"):
        load(rewritten(whole, covidnets_fused_cpu="0"), 1)


def test_other_safetensors(tmp_path):
    save_file({"weight": np.zeros(3)}, tmp_path / "checkpoint")
    with pytest.raises(EngineError, match="not a whole fused-cpu engine"):
        load(tmp_path / "checkpoint", 1)


@pytest.mark.parametrize(
    "change", [lambda p: p[:-64], lambda p: p.view(np.int8), lambda p: p[None]]
)
def test_wrong_parameters(whole, change):
    with pytest.raises(EngineError, match="of parameters"):
        load(rewritten(whole, change_parameters=change), 1)


@seeded
@given(st.data())
def test_cut_or_flipped_bytes(whole, data):
    content = bytearray(whole.read_bytes())
    at = data.draw(st.integers(0, 800) | st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        content[at] ^= 1 << data.draw(st.integers(0, 7))
    (path := whole.with_name("damaged")).write_bytes(content)
    with pytest.raises(EngineError):
        load(path, 1)


@settings(seeded, max_examples=1000)
@given(st.data())
def test_any_layout_is_refused_or_stays_within_its_memory(whole, data):
    numbers = st.integers(-2, 9) | st.sampled_from([31, 32, 64, 8192, 2**31, -(2**63), 2**70])
    values = numbers | st.sampled_from([None, 1.5, "1", [], {}, [1, 0, 32], [2, 0, 32]])

    def change(layout):
        node = layout[data.draw(st.integers(0, 1))]
        at = data.draw(st.integers(0, len(node) - 1))
        while isinstance(node[at], list) and data.draw(st.integers(0, 9)) < 9:
            node, at = node[at], data.draw(st.integers(0, len(node[at]) - 1))
        node[at] = data.draw(values)

    with suppress(EngineError):
        network = PackedNetwork.load(rewritten(whole, change))
        calls, arena_floats = place(network)
        tensors = calls[:, 1:16].reshape(-1, 5)[1:-2].astype(np.int64)
        offset, height, width, channels, pitch = tensors.T
        assert (offset >= 0).all()
        assert (offset + (height * width - 1) * pitch + channels <= arena_floats).all()
        FusedCpu(network, 2).run(np.zeros((1, *network.buffers[0][:2]), np.uint8))


@pytest.mark.parametrize("settings", [{"outputs": 48}, {"outputs": 32, "size": 3, "pool": True}])
def test_export_names_what_the_kernels_lack(settings):
    with pytest.raises(ExportError, match="fused-cpu engine cannot run"):
        lower(Builder(4, 4).conv(**settings).plan())
