"""What PyTorch makes of a plan, for checking any engine's kernels."""

import torch
from torch.nn import functional

from covidnets.engines import Outputs


def run_in_pytorch(plan, canvases):
    """The outputs and every buffer, step by step in FP64."""
    buffers = [
        torch.zeros(len(canvases), buffer.channels, buffer.height, buffer.width, dtype=torch.double)
        for buffer in plan.buffers
    ]

    def at(view):
        return buffers[view.buffer][:, view.offset : view.offset + view.channels]

    def wide(values):
        return torch.tensor(values, dtype=torch.double)

    def read(step):
        if not step.activation:
            return at(step.source)
        scale, shift = (
            wide(v)[:, None, None] for v in (step.activation.scale, step.activation.shift)
        )
        return (at(step.source) * scale + shift).relu()

    stem, *convs, head = plan.steps
    grey = wide(canvases)[:, None] - stem.centre
    weight = torch.stack([wide(stem.weight), wide(stem.inside)], 1)
    x = torch.cat([grey, torch.ones_like(grey)], 1)
    x = functional.conv2d(x, weight, wide(stem.bias), stem.stride, stem.padding)
    at(stem.target)[:] = functional.max_pool2d(x.relu(), 3, 2, 1)
    for conv in convs:
        x = functional.avg_pool2d(read(conv), 2) if conv.pool else read(conv)
        weight = wide(conv.weight).permute(0, 3, 1, 2)
        x = functional.conv2d(x, weight, wide(conv.bias), conv.stride, conv.padding)
        x = x + at(conv.residual) if conv.residual else x
        at(conv.target)[:] = x.relu() if conv.relu else x
    maps = functional.conv2d(read(head), wide(head.weight)[:, :, None, None], wide(head.bias))
    maps, opacity = (maps[:, :-1], [maps[:, -1:]]) if head.opacity else (maps, [])
    outputs = maps.mean((2, 3)), read(head).mean((2, 3)), maps, *opacity
    outputs = Outputs(*(values.numpy() for values in outputs))
    return outputs, [buffer.permute(0, 2, 3, 1).numpy() for buffer in buffers]
