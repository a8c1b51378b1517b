"""Read the labels of a round's images off the classifier's change.

Cross-entropy gives the classifier's bias the gradient p̄ − n/N, with p̄ the mean prediction and n the count of
each class among the N images. For one image the only negative entry is its class (Zhao et al. 2020). For
more, p̄ is estimated on random images, and n = N·(p̄ − gradient) is rounded.
"""

import torch
from torch import Tensor, nn

from silonorm.auditing.observation import Observation

_MAX_PROBE_IMAGES = 32


def recover_labels(seen: Observation, generator: torch.Generator) -> tuple[Tensor, bool]:
    """A label for each image, in no order, and False if they are guesses because no classifier is sent."""
    count = sum(seen.batch_sizes)
    head, features, probabilities = _probe(seen, generator)
    gradient = seen.mean_gradient()
    if f"{head}.weight" not in gradient:
        return torch.randint(len(probabilities), (count,), generator=generator), False
    if f"{head}.bias" in gradient and not seen.protected:
        per_class = gradient[f"{head}.bias"]
    else:
        # Row c of the weight's gradient is about the bias's entry c times the mean feature, and has many
        # values over which noise averages out.
        per_class = gradient[f"{head}.weight"] @ features / features.square().sum().clamp_min(1e-12)
    if count == 1:
        return per_class.argmin().view(1), True
    shares = (probabilities - per_class).clamp_min(0) + 1e-9
    return torch.repeat_interleave(_rounded(count * shares / shares.sum(), count)), True


@torch.no_grad()
def _probe(seen: Observation, generator: torch.Generator) -> tuple[str, Tensor, Tensor]:
    """The name of the last linear layer that runs, its mean input, and the mean prediction."""
    linear = [name for name, layer in seen.network.named_modules() if isinstance(layer, nn.Linear)]
    images = torch.rand(min(seen.batch_sizes[0], _MAX_PROBE_IMAGES), *seen.image_shape, generator=generator)
    logits, inputs = seen.forward(images.to(next(seen.network.parameters())), {}, linear)
    name, features = inputs.popitem() if inputs else ("no linear layer", logits)
    return name, features.flatten(0, -2).mean(0), logits.softmax(1).mean(0)


def _rounded(amounts: Tensor, total: int) -> Tensor:
    """Whole numbers that add up to `total`, by the largest remainders."""
    whole = amounts.floor().long()
    whole[(amounts - whole).argsort(descending=True)[: total - int(whole.sum())]] += 1
    return whole
