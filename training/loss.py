"""What training minimises."""

from collections.abc import Sequence

from torch import Tensor

from covidnets.training.feed import Batch
from covidnets.training.recipes import Recipe
from covidnets.verdict.rule import HEALTHY


def loss_of(logits: Tensor, batch: Batch, classes: Sequence[str], recipe: Recipe) -> Tensor:
    """Cross-entropy, plus the divergence between views. `logits` is [slices, views, classes]."""
    logs = logits.log_softmax(2)
    likelihood = logs.take_along_dim(batch.labels.view(-1, 1, 1), 2)[..., 0]
    if HEALTHY in classes:
        # `healthy` on an ill patient's slice is partly forgiven.
        share = recipe.clear_share * batch.from_ill[:, None]
        likelihood = likelihood.logaddexp(share.log() + logs[..., classes.index(HEALTHY)])
    first, last = logs[:, 0], logs[:, -1]
    divergence = ((first.exp() - last.exp()) * (first - last)).sum(1).mean()
    entropy = -likelihood.lerp(logs.mean(2), recipe.label_smoothing).mean()
    return entropy + recipe.consistency * divergence
