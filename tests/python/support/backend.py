"""For the tests of the compiler's backend."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.pattern_matcher import stable_topological_sort

from convgrad._backend import FUSIONS, join_calls, rewrite

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Traced:
    """The backend up to Inductor. It notes the operators of both passes."""

    def __init__(self, forbid=()):
        self.allowed, self.operators = set(FUSIONS) - set(forbid), []

    def __call__(self, module, inputs):
        rewrite(module, self.allowed)
        return aot_autograd(fw_compiler=self._note, keep_inference_input_mutations=True)(module, inputs)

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
