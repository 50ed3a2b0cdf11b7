"""The backward pass sees a buffer as the forward pass read it, though that has overwritten it since."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.backend import DEVICES, Block, check, image

pytestmark = pytest.mark.usefixtures("fresh_backend")


def _restores_statistics(self, x):
    old = self.norm.running_mean.clone()
    y = self.norm(x)
    self.norm.running_mean.data.copy_(old)
    return y


def _renormalizes(self, x):
    deviation = (self.norm.running_var.view(-1, 1, 1) + 1).sqrt()
    is_wide = (self.norm.running_var > 1.6).view(-1, 1, 1)
    count = self.norm.num_batches_tracked + 1
    return self.norm(self.conv(x)) * deviation * (is_wide + 1.0) * count


@pytest.mark.parametrize(
    ("body", "backend"),
    [(_restores_statistics, "inductor"), (_restores_statistics, "convgrad"), (_renormalizes, "convgrad")],
)
def test_inductor_keeps_what_was_read_of_running_statistics(body, backend):
    check(Block(body), image(), backend=backend, converted=backend == "inductor", steps=2)


def test_a_gate_is_repeated_from_a_buffers_old_values(caplog):
    def gated(self, x):
        y = self.conv(x * (self.norm.weight + self.norm.running_mean).view(1, 4, 1, 1))
        self.norm.running_mean.mul_(0.5)
        return y

    check(Block(gated), image(), backend="convgrad")
    assert "computed again" in caplog.text


class Stateful(nn.Module):
    def __init__(self, body, calls=1):
        super().__init__()
        self.block, self.body, self.calls = Block(None), body, calls
        self.register_buffer("state", image())

    def forward(self, x):
        for _ in range(self.calls):
            y = self.block.other(self.body(self.block.norm(self.block.conv(x)), self.state))
            self.state.copy_(x.detach())
            x = y.tanh()
        return x


_BODIES = {
    "sum": lambda y, state: F.gelu(y + state),
    "scaled": lambda y, state: F.relu(y + 0.5 * state) * 2,
    "views": lambda y, state: (y + state.transpose(0, 1)[1:2].unbind()[0][:, None]).sin(),
    "copy": lambda y, state: y * state.clone(),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("body", _BODIES)
def test_a_state_is_read_before_it_is_overwritten(body, device):
    check(Stateful(_BODIES[body]).to(device), image(device), backend="convgrad", steps=2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keywords", [{"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_state_is_overwritten_twice_in_each_step(keywords, device):
    check(Stateful(_BODIES["sum"], 2).to(device), image(device), backend="convgrad", steps=4, **keywords)


def test_a_state_may_be_overwritten_after_the_graph():
    class Broken(Stateful):
        def forward(self, x):
            y = self.block.other(F.gelu(self.block.norm(self.block.conv(x)) + 0.5 * self.state))
            torch._dynamo.graph_break()
            self.state.copy_(x.detach())
            return y

    check(Broken(None), image(), backend="convgrad", fullgraph=False, steps=2)


def test_an_input_with_gaps_is_overwritten():
    def body(weight, state):
        y = (weight + state).sin()
        state.mul_(2)
        return y

    weight, state = torch.randn(4, 3, requires_grad=True), torch.randn(4, 7)[:, 1::2]
    expected = (weight + state).cos(), state * 2
    torch.compile(body, backend="convgrad")(weight, state).sum().backward()
    torch.testing.assert_close((weight.grad, state), expected)
