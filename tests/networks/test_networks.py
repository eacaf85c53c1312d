import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from covidnets.errors import DataError
from covidnets.imaging.canvas import CanvasSize
from covidnets.networks.architectures import ARCHITECTURES, Network, normalise
from covidnets.networks.checkpoint import Checkpoint
from covidnets.training.pretrained import parent_weights, transfer


@pytest.mark.parametrize(
    ("name", "total", "trainable"),
    [
        ("covid_resnet", 9_840_195, 9_614_851),
        ("covid_densenet", 3_128_963, 2_751_107),
        ("resnet50", 23_514_179, 23_514_179),
        ("densenet121", 6_956_931, 6_956_931),
    ],
)
def test_parameter_counts(name, total, trainable):
    parameters = list(Network(name, 3).parameters())
    assert sum(each.numel() for each in parameters) == total
    assert sum(each.numel() for each in parameters if each.requires_grad) == trainable


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_shared_layer_comes_from_the_parent_and_no_other(name, parents):
    parent = {
        key: torch.full_like(value, 7) for key, value in parent_weights(name, parents).items()
    }
    network = Network(name, 3)
    transfer(network, parent)
    kept = {
        key.removeprefix("trunk.").split(".")[0]
        for key, value in network.named_parameters()
        if (value != 7).any()
    }
    fresh = {"adapter2", "adapter3", "adapter4", "norm5"} if name == "covid_densenet" else set()
    assert kept == {"classifier", *fresh}


def test_a_baseline_computes_its_parents_features(parents):
    from torchvision.models import resnet50

    parent, network = resnet50().eval(), Network("resnet50", 3).eval()
    transfer(network, parent.state_dict())
    parent.fc = torch.nn.Identity()
    canvases = torch.randint(0, 256, (1, 64, 64), dtype=torch.uint8)
    torch.testing.assert_close(network.features(canvases), parent(normalise(canvases)))


def test_another_networks_weights_are_refused(parents):
    with pytest.raises(DataError, match="are not timm/resnet50"):
        transfer(Network("covid_resnet", 3), parent_weights("densenet121", parents))


def test_a_checkpoint_keeps_what_it_was_given_in_fp16(tmp_path):
    path, network = tmp_path / "a.safetensors", Network("covid_densenet", 2)
    Checkpoint(network, ("a", "b"), CanvasSize(64, 96), frozenset({bytes(range(16))})).save(path)
    loaded = Checkpoint.load(path)
    assert (loaded.classes, loaded.canvas, loaded.training_slices) == (
        ("a", "b"),
        CanvasSize(64, 96),
        {bytes(range(16))},
    )
    assert load_file(path)["trunk.conv0.weight"].dtype == torch.float16
    torch.testing.assert_close(
        loaded.network.state_dict(), network.state_dict(), atol=1e-3, rtol=1e-3
    )


def test_files_that_are_not_whole_checkpoints_are_refused(checkpoints, tmp_path):
    path, source = tmp_path / "a.safetensors", checkpoints[1]
    with safe_open(source, "pt") as file:
        later = json.loads(file.metadata()["covidnets"]) | {"format_version": 3}
    damage = {
        "upgrade covidnets": lambda: save_file(
            load_file(source), path, {"covidnets": json.dumps(later)}
        ),
        "not a whole": lambda: path.write_bytes(source.read_bytes()[:-9]),
        "covidnets checkpoint": lambda: torch.save({"pickled": 1}, path),
    }
    for message, write in damage.items():
        write()
        with pytest.raises(DataError, match=message):
            Checkpoint.load(path)
