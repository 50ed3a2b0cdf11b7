"""Convolution layers, random or written out, and their definition in PyTorch."""

import math
from dataclasses import dataclass

import torch.nn.functional as F

MAX_PRODUCTS = 1_500_000  # keeps the reference engine and float64 PyTorch quick


@dataclass(frozen=True)
class Layer:
    input_size: tuple
    weight_size: tuple
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    transposed: bool = False
    output_padding: object = 0

    @property
    def rank(self):
        return len(self.weight_size) - 2

    @property
    def batched(self):
        return len(self.input_size) == len(self.weight_size)

    @property
    def batch(self):
        return self.input_size[0] if self.batched else 1

    @property
    def out_channels(self):
        return self.weight_size[1] * self.groups if self.transposed else self.weight_size[0]

    @property
    def geometry(self):
        names = ("stride", "padding", "dilation", "groups", "transposed", "output_padding")
        return {name: getattr(self, name) for name in names}

    def per_axis(self, value):
        return (value,) * self.rank if isinstance(value, int) else tuple(value)

    def axes(self):
        """(size, reach, stride, before, after, output_padding) of each spatial axis."""
        for axis in range(self.rank):
            size, stride = self.input_size[axis - self.rank], self.per_axis(self.stride)[axis]
            reach = (self.weight_size[2 + axis] - 1) * self.per_axis(self.dilation)[axis] + 1
            if self.padding == "same":
                spanned = stride * (-(-size // stride) - 1) + reach
                total = max(reach - stride if self.transposed else spanned - size, 0)
                pair = (total // 2, total - total // 2)
            else:
                pair = self.per_axis(0 if self.padding == "valid" else self.padding)[axis]
            before, after = (pair, pair) if isinstance(pair, int) else pair
            yield size, reach, stride, before, after, self.per_axis(self.output_padding)[axis]

    @property
    def output_size(self):
        image = [
            (size - 1) * stride + reach + extra - before - after
            if self.transposed
            else (size + before + after - reach) // stride + 1
            for size, reach, stride, before, after, extra in self.axes()
        ]
        return (*self.input_size[: self.batched], self.out_channels, *image)

    @property
    def products(self):
        pixels = (self.input_size if self.transposed else self.output_size)[-self.rank :]
        return self.batch * math.prod(pixels) * math.prod(self.weight_size)

    def forward(self, x, w):
        """PyTorch's convolution. It has no uneven padding, so padding is a step of its own."""
        options = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        axes = list(self.axes())[::-1]
        pads = [pad for axis in axes for pad in axis[3:5]]
        if not self.transposed:
            return getattr(F, f"conv{self.rank}d")(F.pad(x, pads), w, **options)
        full = getattr(F, f"conv_transpose{self.rank}d")(x, w, **options)
        full = F.pad(full, [pad for axis in axes for pad in (0, axis[5])])
        return F.pad(full, [-pad for pad in pads])


def _random_channels(rng):
    """Groups, and the channels of each on the two sides."""
    return rng.choice(
        [
            (1, rng.randint(1, 9), rng.randint(1, 9)),
            (1, rng.randint(7, 40), rng.randint(7, 40)),
            (1, rng.choice([8, 16, 32, 64]), rng.choice([8, 16, 32, 64, 72])),
            (1, *rng.sample([rng.randint(1, 4), rng.randint(5, 40)], 2)),
            (rng.randint(2, 4), rng.randint(1, 9), rng.randint(1, 9)),
            (rng.randint(2, 35), 1, rng.choice([1, 1, 2, 3])),
        ]
    )


def _random_geometry(rng, rank, transposed):
    """Taps, and the geometry. Half are the usual layers, which the fastest kernels serve."""
    if rng.random() < 0.5:
        taps = rng.choice([1, 3, 3, 3, 5])
        return (taps,) * rank, {"stride": rng.choice([1, 1, 2]), "padding": rng.choice([0, taps // 2])}
    taps = tuple(rng.randint(1, 7 - rank) for _ in range(rank))
    stride = tuple(rng.randint(1, 3) for _ in range(rank))
    dilation = tuple(rng.randint(1, 3) for _ in range(rank))
    even = tuple(rng.randint(0, 3) for _ in range(rank))
    uneven = tuple((rng.randint(0, 3), rng.randint(0, 3)) for _ in range(rank))
    geometry = {"stride": stride, "dilation": dilation}
    geometry["padding"] = rng.choice([even, uneven, uneven, "valid", "valid" if transposed else "same"])
    if transposed:
        geometry["output_padding"] = tuple(
            rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)
        )
    return taps, geometry


def random_layer(rng, *, batched=None, grouped=True, max_products=MAX_PRODUCTS):
    rank = rng.randint(1, 3)
    transposed = rng.random() < 0.3
    batched = rng.random() < 0.85 if batched is None else batched
    while True:
        groups, first, second = _random_channels(rng)
        taps, geometry = _random_geometry(rng, rank, transposed)
        longest = {1: [150], 2: [14, 40], 3: [6, 8, 20]}[rank]
        image = [rng.choice([rng.randint(1, most), rng.randint(4, most), most // 4 * 4]) for most in longest]
        input_size = (*[rng.randint(1, 4)] * batched, groups * (first if transposed else second), *image)
        layer = Layer(
            input_size, (groups * first, second, *taps), groups=groups, transposed=transposed, **geometry
        )
        if min(layer.output_size) >= 1 and layer.products <= max_products and (grouped or groups == 1):
            return layer
