"""The fused engine and its peers. Each makes a function that fills the outputs from canvases."""

import copy

import torch
import torch._inductor.config
from torch.fx.experimental.optimization import fuse

from covidnets.engines import cuda, fused_gpu, nvidia, tensorrt
from covidnets.export.half import to_half
from covidnets.export.tensorrt import build_plan
from covidnets.networks.architectures import IMAGENET_MEAN, IMAGENET_STD

FUSED = "fused-gpu"


class _Deployed(torch.nn.Module):
    """FP16 and channels-last, with every batch norm that follows a convolution folded into it."""

    def __init__(self, network):
        super().__init__()
        self.trunk = fuse(copy.deepcopy(network.trunk).eval())
        self.classifier = copy.deepcopy(network.classifier)
        mean, std = (torch.tensor(values) for values in (IMAGENET_MEAN, IMAGENET_STD))
        self.register_buffer("slope", 1 / (255 * std))
        self.register_buffer("offset", -mean / std)
        self.to(cuda.DEVICE, torch.half, memory_format=torch.channels_last).eval()

    def forward(self, canvases):
        # Broadcast over a last axis, the colours are channels-last without a copy.
        rgb = torch.addcmul(self.offset, canvases.unsqueeze(3).half(), self.slope)
        return self.classifier(self.trunk(rgb.permute(0, 3, 1, 2)).mean((2, 3)))


def _filling_logits(module):
    """The PyTorch peers are spared the features and the maps."""
    torch.backends.cudnn.benchmark = True

    @torch.no_grad()
    def network(canvases, logits, *_):
        logits.copy_(module(canvases))

    return network


def pytorch(member, batch, folder):
    return _filling_logits(_Deployed(member.network))


def torch_compile(member, batch, folder):
    # The race captures its own graph. With `fullgraph`, falling back to eager is an error.
    options = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    module = torch.compile(
        _Deployed(member.network), fullgraph=True, dynamic=False, options=options
    )

    def frozen(canvases):
        # Dynamo decides whether weights are constants before `options` apply.
        with torch._inductor.config.patch(freezing=True):
            return module(canvases)

    return _filling_logits(frozen)


def tensorrt_plan(member, batch, folder):
    """From the rewritten graph, which is less work than the plain one, and for this very batch."""
    path = folder / f"{member.network.architecture}-{batch}.plan"
    path.write_bytes(build_plan(to_half(member.model), usual=batch, most=batch))
    return tensorrt.Context(tensorrt.LoadedPlan(path))


def fused(member, batch, folder):
    return member.schedule().network(batch)


SIDES = {
    FUSED: fused,
    "pytorch": pytorch,
    "torch.compile": torch_compile,
    "tensorrt": tensorrt_plan,
}


def unavailable(side):
    if side == "pytorch":
        return nvidia.unavailable((7, 0))
    # torch.compile writes Triton kernels too, so it needs what the fused engine does.
    return (tensorrt if side == "tensorrt" else fused_gpu).unavailable()
