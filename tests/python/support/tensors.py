"""Tensors in odd layouts, and memory that shows a stray or missing write."""

import torch

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = ["first", "first", "last", "last", "permuted", "offset", "sliced"]
GUARD_BYTES = 256


def short_name(value):
    return str(value).removeprefix("torch.")


def generator_of(rng):
    return torch.Generator().manual_seed(rng.getrandbits(32))


def nan_buffer(rng, shape, layout, dtype, device, channel_axis=1):
    """A view in that layout, and the larger buffer, full of NaN, in which it lies."""
    order = list(range(len(shape)))
    if layout == "last" and len(shape) > channel_axis:
        order.append(order.pop(channel_axis))
    if layout in ("permuted", "sliced"):
        rng.shuffle(order)
    strides, count = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = count * rng.randint(1, 2) if layout == "sliced" else count
        count = strides[axis] * max(shape[axis], 1) + (layout == "sliced")
    offset = GUARD_BYTES + (layout in ("offset", "sliced"))
    buffer = torch.full((offset + count + GUARD_BYTES,), torch.nan, dtype=dtype, device=device)
    return buffer.as_strided(shape, strides, offset), buffer


def lay_out(rng, values, layout, device, channel_axis=1):
    """A copy with NaN in every gap. An "expanded" one repeats its first slice along some axis."""
    if layout == "expanded":
        return values.narrow(rng.randrange(values.ndim), 0, 1).to(device).expand(values.shape)
    view, _ = nan_buffer(rng, values.shape, layout, values.dtype, device, channel_axis)
    return view.copy_(values)


class GuardedAllocator:
    """Stands in for the adapter's `empty`: results and workspaces start as NaN, between guard bytes."""

    def __init__(self):
        self.buffers = []
        self.workspaces = []

    def __call__(self, like, shape, strides, dtype):
        dtype = getattr(torch, dtype)
        size = torch.Size(shape).numel() * dtype.itemsize
        buffer = torch.full((size + 2 * GUARD_BYTES,), 255, dtype=torch.uint8, device=like.device)
        self.buffers.append(buffer)
        if dtype == torch.bool:
            self.workspaces.append(size)
        return buffer[GUARD_BYTES : GUARD_BYTES + size].view(dtype).as_strided(shape, strides)

    def check(self):
        while self.buffers:
            buffer = self.buffers.pop()
            guards = torch.cat([buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]])
            assert (guards == 255).all(), "a write beside a result or workspace"
