"""Bending Gaussian operands into what trained models give: outlier channels, sink tokens and all-negative logits."""

import math

import torch

GAINS = (2.0**-14, 2.0**-13, 2.0**-7, 2.0**6, 2.0**11, 2.0**11)  # of float16's upstream gradients: 6e-5 to 2,048
DEPTH, SINK_LEAD = 20, 8  # all logits fall by the first, and a sink token's rise by the second


class ModelLike:
    """One case's choices. They have their own draws, and change only values, so they select no compiled variant."""

    def __init__(self, draws, dtype):
        self.draws = draws
        chosen = draws.randint(1, 7)
        self.outliers, self.sink_tokens, self.negative = (bool(chosen >> bit & 1) for bit in range(3))
        self.gain = draws.choice(GAINS) if dtype == torch.float16 else 1.0

    def __repr__(self):
        return repr({name: x for name, x in vars(self).items() if name != "draws"})

    def widen_channels(self, *tensors, factor=8):
        """The same two channels of each."""
        channels = [self.draws.randrange(tensors[0].shape[-1]) for _ in range(2 * self.outliers)]
        for x in tensors:
            for channel in set(channels):
                x[..., channel] *= factor

    def sinks_among(self, keys):
        """The first token, and about one in a hundred."""
        return [0, *self.draws.sample(range(keys), keys // 100)] if keys and self.sink_tokens else []

    def bend(self, q, k, scale, sink=None):
        """In place. `k` is [..., key heads, dim]. Learned sinks fall with the logits."""
        self.widen_channels(k)
        sign, size = math.copysign(1, scale), abs(scale) or 1
        low, high = self.draws.sample(range(q.shape[-1]), 2)
        if self.negative:
            q[..., low], k[..., low] = -sign * math.sqrt(DEPTH / size), math.sqrt(DEPTH / size)
            if sink is not None:
                sink -= DEPTH
        if self.sink_tokens:
            q[..., high], k[..., high] = sign * math.sqrt(SINK_LEAD / size), 0
            k[..., self.sinks_among(k.shape[-3]), :, high] = math.sqrt(SINK_LEAD / size)
        if q.dtype == torch.float32:  # dots of eighths are exact in any order, as those of 16-bit inputs nearly are
            for x in (q, k):
                x.mul_(8).round_().div_(8)
