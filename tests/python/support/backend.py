"""For the tests of the compiler's backend."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch._inductor.pattern_matcher import stable_topological_sort

import convgrad.nn
from convgrad._backend import FUSIONS, join_calls, kernels, rewrite, share_saved
from convgrad._torch import precompile

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Traced:
    """The backend up to Inductor. It notes the operators of both passes."""

    def __init__(self, forbid=()):
        self.allowed, self.operators = set(FUSIONS) - set(forbid), []

    def __call__(self, module, inputs):
        rewrite(module, self.allowed)
        trace = aot_autograd(
            fw_compiler=self._note, partition_fn=self._partition, keep_inference_input_mutations=True
        )
        return trace(module, inputs)

    def _partition(self, module, *arguments, **keywords):
        share_saved(module.graph, self.allowed)
        return default_partition(module, *arguments, **keywords)

    def _note(self, module, _):
        join_calls(module.graph, self.allowed)
        stable_topological_sort(module.graph)
        module.recompile()
        calls = [each for each in module.graph.nodes if each.op == "call_function"]
        self.operators += [
            str(each.args[0] if "auto_functional" in str(each.target) else each.target) for each in calls
        ]
        return torch._functorch.aot_autograd.make_boxed_func(module)

    def has(self, *words):
        return any(word in each for each in self.operators for word in words)


class Planned(Traced):
    """It also plans the graphs' calls, as the backend does on a GPU, and notes their kinds."""

    def __init__(self):
        super().__init__()
        self.kinds = set()

    def _note(self, module, inputs):
        compiled = super()._note(module, inputs)
        for kind, arguments in kernels.calls_of(module.graph):
            precompile._in_pool(precompile.plan_call, kind, arguments).result()
            self.kinds.add(kind.name)
        return compiled


def step(model, run, *inputs, autocast=False):
    """The output, every gradient and every buffer."""
    model.zero_grad()
    inputs = [each.detach().clone().requires_grad_() for each in inputs]
    with torch.autocast(inputs[0].device.type, torch.bfloat16, enabled=autocast):
        output = run(*inputs)
    weights = torch.arange(output.numel()).reshape(output.shape).cos().to(output.device)
    (output * weights).sum().backward()
    gradients = [each.grad for each in (*inputs, *model.parameters())]
    return [output.detach(), *gradients, *[each.clone() for each in model.buffers()]]


def check(model, *inputs, backend=None, converted=False, steps=1, **keywords):
    """Against eager PyTorch in float64, element by element. On a GPU its hardswish has a float32 constant, so
    it runs on the CPU."""
    backend = backend or Traced()
    model, inputs = model.double(), [each.double() for each in inputs]
    with torch.no_grad():
        for each in (*model.parameters(), *(each for each in model.buffers() if each.is_floating_point())):
            each.uniform_(0.5, 1.5) if each.ndim == 1 else each.normal_()
    ours = convgrad.nn.convert(copy.deepcopy(model)) if converted else copy.deepcopy(model)
    compiled = torch.compile(ours, backend=backend, **{"fullgraph": True} | keywords)
    for _ in range(steps):
        found, expected = (
            step(ours, compiled, *inputs),
            step(model.cpu(), model, *(each.cpu() for each in inputs)),
        )
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-8, check_device=False)
    return backend


class Block(nn.Module):
    def __init__(self, body, norm=None, rank=2, bias=False):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.conv, self.other = conv(4, 4, 3, padding=1, bias=bias), conv(4, 4, 1)
        self.norm, self.body = norm or nn.BatchNorm2d(4), body

    def forward(self, x):
        return self.body(self, x)


def image(device="cpu"):
    return torch.randn(3, 4, 5, 6, device=device)


def image_like_outputs(device, layout=torch.channels_last):
    """On a GPU, a convolution's output in float64 always has its channels first."""
    return image(device).to(memory_format=layout if device == "cpu" else torch.contiguous_format)
