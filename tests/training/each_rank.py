"""The command line, keeping what each of torchrun's processes saw and learnt."""

import sys

import torch

from covidnets.commands.main import main
from covidnets.training import loop, ranks, train


def fit(network, *arguments):
    sizes = []
    network.trunk.register_forward_pre_hook(
        lambda trunk, inputs: sizes.append(len(inputs[0])) if trunk.training else None
    )
    loop.fit(network, *arguments)
    seen = {"weights": network.classifier.weight.detach(), "batch sizes": sizes}
    torch.save(seen, arguments[-1].path.with_name(f"rank{ranks.rank()}.pt"))


train.fit = fit
sys.exit(main())
