"""Random edits in every spelling, and their definition in plain PyTorch."""

import itertools

import numpy as np
import torch

from support.tensors import generator_of

EDITS = ["scale", "shift", "channels", "samples", "window"]
COMBINATIONS = [names for count in range(1, 6) for names in itertools.combinations(EDITS, count)]


def random_factor(rng, tensor, batched, values):
    channels, ones = tensor.shape[batched], [1] * (tensor.ndim - 1 - batched)
    shapes = [None, (), (channels, *ones), (channels, *ones), tensor.shape, (1, tensor.shape[-1])]
    if batched:
        shapes += [(len(tensor), 1, *ones), (len(tensor), channels, *ones)]
    shape = rng.choice(shapes)
    if shape is None:
        return rng.choice(values)
    factor = torch.tensor(values)[torch.randint(len(values), shape, generator=generator_of(rng))]
    dtype = rng.choice([tensor.dtype, tensor.dtype, torch.float32, torch.bool])
    return (factor > 0 if dtype == torch.bool else factor.to(dtype)).to(tensor.device)


def random_slice(rng, extent):
    start = rng.randrange((extent + 1) // 2)
    stop = rng.randint((extent + start + 1) // 2, extent + 1)
    forward = slice(rng.choice([start, start - extent]), stop, rng.choice([None, None, None, 2, 3]))
    return rng.choice([forward] * 5 + [slice(None), slice(stop, None, -rng.randint(1, 2))])


def random_choice(rng, extent, device):
    indices = [rng.randrange(-extent, extent) for _ in range(rng.randint(1, extent + 1))]
    mask = [index in indices or index - extent in indices for index in range(extent)]
    spellings = [
        random_slice(rng, extent),
        rng.choice([indices, mask, range(extent // 2, extent), np.array(indices), torch.tensor(mask)]),
        torch.tensor(indices, device=device, dtype=rng.choice([torch.int32, torch.int64])),
        torch.tensor(indices, device=device).repeat_interleave(2)[::2],
        torch.tensor(mask, device=device),
    ]
    return rng.choice(spellings)


def random_edits(rng, tensor, batched, names=None):
    """Their numbers are small integers, so exact data stay exact."""
    names = rng.choice(COMBINATIONS) if names is None else names
    edits = {
        "scale": random_factor(rng, tensor, batched, [-2.0, -1.0, 2.0, 3.0]),
        "shift": random_factor(rng, tensor, batched, [-1.0, 1.0, 2.0]),
        "channels": random_choice(rng, tensor.shape[batched], tensor.device),
        "samples": random_choice(rng, len(tensor), tensor.device) if batched else None,
        "window": tuple(random_slice(rng, extent) for extent in tensor.shape[1 + batched :]),
    }
    return {name: edits[name] for name in names}


def positions(choice, extent):
    """The chosen positions in the order given, repeats included."""
    choice = choice.cpu().numpy() if isinstance(choice, torch.Tensor) else choice
    return np.arange(extent)[slice(None) if choice is None else choice].tolist()


def chosen(tensor, batched, edits):
    parts = [edits.get("samples")] * batched + [edits.get("channels")]
    parts += edits.get("window") or [None] * (tensor.ndim - len(parts))
    mask = np.zeros(tensor.shape, bool)
    mask[np.ix_(*[positions(*axis) for axis in zip(parts, tensor.shape, strict=True)])] = True
    return torch.from_numpy(mask).to(tensor.device)


def built(tensor, batched, edits):
    """What cg.lazy(tensor, **edits) stands for."""
    scale = torch.as_tensor(edits.get("scale", 1), dtype=torch.float64, device=tensor.device)
    shift = torch.as_tensor(edits.get("shift", 0), dtype=torch.float64, device=tensor.device)
    return torch.where(chosen(tensor, batched, edits), tensor.double() * scale + shift, 0).to(tensor.dtype)


def spoil_unchosen(tensor, batched, edits):
    """Puts NaN where it must not be read, unless elements share memory."""
    if 0 not in tensor.stride():
        tensor.masked_fill_(~chosen(tensor, batched, edits), torch.nan)
