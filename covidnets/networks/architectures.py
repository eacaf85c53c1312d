"""The COVID-Nets and their baselines, cut from torchvision's ResNet-50 and DenseNet-121."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torchvision.models import DenseNet, ResNet
from torchvision.models.resnet import Bottleneck

from covidnets.errors import UsageError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Layers = OrderedDict[str, nn.Module]
Depths = tuple[int, int, int, int]
DENSENET121_DEPTHS = (6, 12, 24, 16)


def _resnet_layers(depths: Depths) -> Layers:
    layers = OrderedDict(ResNet(Bottleneck, list(depths)).named_children())
    del layers["avgpool"], layers["fc"]
    return layers


def _densenet_layers(depths: Depths) -> Layers:
    layers = Layers()
    for name, layer in DenseNet(block_config=DENSENET121_DEPTHS).features.named_children():
        layers[name] = layer
        if name.startswith("denseblock"):
            stage = int(name[-1])
            dropped = list(layer)[depths[stage - 1] :]
            if dropped:
                # A shortened block is widened again, so that the parent's next layer still fits.
                kept = layer[dropped[0]].norm1.num_features
                whole = kept + sum(layer.pop(key).conv2.out_channels for key in dropped)
                layers[f"adapter{stage}"] = nn.Conv2d(kept, whole, 1, bias=False)
    layers["relu5"] = nn.ReLU(inplace=True)
    return layers


@dataclass(frozen=True)
class Architecture:
    layers: Callable[[], Layers]
    features: int
    parent: str
    last_frozen: str | None = None
    # Layers that the parent also has, but that start afresh.
    fresh: tuple[str, ...] = ()


_RESNET50, _DENSENET121 = "timm/resnet50.tv_in1k", "timm/densenet121.tv_in1k"
ARCHITECTURES = {
    "covid_resnet": Architecture(partial(_resnet_layers, (3, 3, 2, 1)), 2048, _RESNET50, "layer1"),
    "covid_densenet": Architecture(
        partial(_densenet_layers, (6, 10, 2, 1)), 1024, _DENSENET121, "transition1", ("norm5",)
    ),
    "resnet50": Architecture(partial(_resnet_layers, (3, 4, 6, 3)), 2048, _RESNET50),
    "densenet121": Architecture(partial(_densenet_layers, DENSENET121_DEPTHS), 1024, _DENSENET121),
}


def architecture_named(name: str) -> Architecture:
    if name not in ARCHITECTURES:
        raise UsageError(f"unknown architecture {name!r}; choose from {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name]


def normalise(canvases: Tensor) -> Tensor:
    """Grey levels [batch, height, width] to the three channels that ImageNet weights expect."""
    # Plain numbers, since making a tensor of them would make a GPU wait for the copy.
    channels = zip(IMAGENET_MEAN, IMAGENET_STD, strict=True)
    stacked = torch.stack([(canvases / 255 - mean) / std for mean, std in channels], -1)
    return stacked.movedim(-1, 1)


class Network(nn.Module):
    """A convolutional trunk, average pooling and a linear classifier.

    `opacity` is one more linear output: the share of the lung that is opaque, before it is
    clipped to between 0 and 1.
    """

    def __init__(self, architecture: str, classes: int, opacity: bool = False) -> None:
        super().__init__()
        self.architecture = architecture
        spec = architecture_named(architecture)
        layers = spec.layers()
        self.trunk = nn.Sequential(layers)
        self.classifier = nn.Linear(spec.features, classes)
        self.opacity = nn.Linear(spec.features, 1) if opacity else None
        self.frozen_depth = list(layers).index(spec.last_frozen) + 1 if spec.last_frozen else 0
        self.frozen.requires_grad_(False)

    @property
    def frozen(self) -> nn.Module:
        return self.trunk[: self.frozen_depth]

    def features(self, canvases: Tensor) -> Tensor:
        maps: Tensor = self.trunk(normalise(canvases))
        return maps.mean((2, 3))

    def forward(self, canvases: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(canvases))
        return logits
