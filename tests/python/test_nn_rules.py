"""Rules that edit grad_output."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.testing import assert_close

import convgrad as cg
from convgrad.nn import WeightGradientQueue, convert
from support.modules import layer_twins, loss_of, needs_torchscript, step, twice, unit_gradients, unit_layer


def strongest(dy):
    return dy.square().sum((0, 2, 3)).topk(2).indices


RULES = {
    "tensor": torch.tanh,
    "numbers": lambda dy: cg.lazy(dy, scale=0.3, shift=-1),
    "arrays": lambda dy: cg.lazy(dy, scale=dy > 0, shift=dy.mean((0, 2, 3), keepdim=True)),
    "indices": lambda dy: cg.lazy(dy, channels=strongest(dy)),
    "lists": lambda dy: cg.lazy(dy, channels=[-1, 0, 0], samples=[False, True]),
    "slices": lambda dy: cg.lazy(dy, shift=1.0, channels=slice(None, None, -2)),
    "window": lambda dy: cg.lazy(dy, shift=1.0, window=(slice(1, 3), slice(None, None, 2))),
}


def expected_step(model, x, rules):
    """Autograd's gradients, each from its own edit of grad_output."""
    output = model(x)
    (dy,) = torch.autograd.grad(loss_of(output), output)
    edits = [rule(dy) if rule else dy for rule in rules]
    edits = [each.materialize() if isinstance(each, cg.Lazy) else each for each in edits]
    pairs = zip([x, model.weight, model.bias], edits, strict=True)
    return [output, *(torch.autograd.grad(output, *pair, retain_graph=True)[0] for pair in pairs)]


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("which", range(3), ids=["input", "weight", "bias"])
def test_a_rule_edits_its_own_gradient_only(which, name):
    rules = [RULES[name] if index == which else None for index in range(3)]
    theirs, ours, x = layer_twins("2d", input_rule=rules[0], weight_rule=rules[1], bias_rule=rules[2])
    assert_close(step(ours, x), expected_step(theirs, x, rules))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("way", ["compile", "func", "create_graph"])
def test_rules_hold_wherever_the_backward_pass_is_traced(way, name):
    rule = RULES[name]
    theirs, ours, x = layer_twins("2d", input_rule=rule, weight_rule=rule, bias_rule=rule)
    if way == "compile":
        torch.compiler.reset()
        gradients = step(torch.compile(ours, fullgraph=True, backend="aot_eager"), x)[1:]
    elif way == "func":
        loss = lambda x, parameters: loss_of(torch.func.functional_call(ours, parameters, x))  # noqa: E731
        dx, rest = torch.func.grad(loss, (0, 1))(x, dict(ours.named_parameters()))
        gradients = [dx, *rest.values()]
    else:
        gradients = torch.autograd.grad(loss_of(ours(x)), [x, *ours.parameters()], create_graph=True)
    assert_close(list(gradients), expected_step(theirs, x, [rule] * 3)[1:])


def test_a_rule_is_differentiated_too():
    rule = RULES["arrays"]
    _, ours, x = layer_twins("2d", input_rule=rule, weight_rule=rule, bias_rule=rule)
    output = ours(x)
    dy = torch.randn_like(output, requires_grad=True)
    inputs = (x, *ours.parameters())
    assert torch.autograd.gradcheck(
        lambda dy: torch.autograd.grad(output, inputs, dy, create_graph=True), dy, fast_mode=True
    )


@pytest.mark.parametrize("rule", [lambda dy: dy.float() * 2, lambda dy: cg.lazy(dy.float(), scale=2)])
def test_a_rule_may_return_another_type(rule):
    theirs, ours, x = layer_twins("2d", weight_rule=rule)
    assert_close(step(ours, x)[2], 2 * step(theirs, x)[2], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda dy: None, TypeError, "weight_rule returned a NoneType"),
        (lambda dy: dy[:1], ValueError, r"weight_rule returned shape \(1, 4, 4, 8\)"),
    ],
)
def test_wrong_rules(rule, error, message):
    _, ours, x = layer_twins("2d", weight_rule=rule)
    with pytest.raises(error, match=message):
        step(ours, x)


def test_convert_keeps_the_rules_that_it_is_not_given():
    layer = convert(convert(unit_layer(), weight_rule=twice), input_rule=torch.neg)
    assert unit_gradients(convert(layer)) == (-1, 2)
    assert unit_gradients(convert(layer, weight_rule=None)) == (-1, 1)


@pytest.mark.parametrize("way", ["eager", "create_graph", "queue", "compile"])
def test_a_rule_that_two_gradients_share_is_called_once(way):
    def draw(dy):
        return cg.lazy(dy, channels=torch.randperm(32)[:4])

    queue = WeightGradientQueue()
    layer = convert(
        nn.Conv1d(1, 32, 1), weight_rule=draw, bias_rule=draw, queue=queue if way == "queue" else None
    )
    torch.compiler.reset()
    model = torch.compile(layer, fullgraph=True, backend="aot_eager") if way == "compile" else layer
    loss = model(torch.ones(1, 1, 1)).sum()
    if way == "create_graph":
        dw, db = torch.autograd.grad(loss, list(layer.parameters()), create_graph=True)
    else:
        loss.backward()
        queue.run()
        dw, db = layer.weight.grad, layer.bias.grad
    assert db.sum() == 4
    assert torch.equal(dw.flatten(), db)


def write_through_numpy(dy):
    dy.numpy()[:] = 0.1
    return dy


WRITERS = {
    "in-place": lambda dy: dy.clamp_(-0.1, 0.1),
    "data": lambda dy: dy.data.clamp_(-0.1, 0.1),
    "out": lambda dy: torch.clamp(dy, -0.1, 0.1, out=dy),
    "numpy": write_through_numpy,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_rule_that_writes_to_grad_output_is_refused(name):
    layer, x = convert(unit_layer(), weight_rule=WRITERS[name]), torch.ones(1, 1, 1, requires_grad=True)
    with pytest.raises(RuntimeError, match="weight_rule wrote to grad_output"):
        (layer(x) + x).backward(torch.ones(1, 1, 1))


def test_a_compiled_rule_writes_to_a_copy():
    layer, x = convert(unit_layer(), weight_rule=WRITERS["in-place"]), torch.ones(1, 1, 1, requires_grad=True)
    torch.compiler.reset()
    torch.compile(lambda x: layer(x) + x, fullgraph=True, backend="aot_eager")(x).backward(
        torch.ones(1, 1, 1)
    )
    assert (x.grad.item(), layer.weight.grad.item()) == pytest.approx((2, 0.1))


def test_a_program_that_would_lose_a_rule_is_refused():
    layer, x = convert(unit_layer(), weight_rule=torch.zeros_like), torch.ones(1, 1, 1)
    with pytest.raises(RuntimeError, match="exported or traced program would lose"):
        torch.export.export(layer, (x,))


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_that_would_lose_a_rule_is_refused():
    with pytest.raises(RuntimeError, match="exported or traced program would lose"):
        torch.jit.trace(convert(unit_layer(), weight_rule=torch.zeros_like), torch.ones(1, 1, 1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", [pytest.param("scripted", marks=needs_torchscript), "exported", "lazy"])
def test_a_rule_for_a_layer_that_cannot_be_converted_is_refused(kind):
    make = {
        "scripted": lambda: torch.jit.script(unit_layer()),
        "exported": lambda: torch.export.export(unit_layer(), (torch.ones(1, 1, 1),)).module(),
        "lazy": lambda: nn.LazyConv1d(1, 1),
    }
    model = nn.Sequential(unit_layer(), make[kind]())
    with pytest.raises(ValueError, match="cannot be converted, and would ignore it: 1"):
        convert(model, weight_rule=torch.zeros_like)
    assert type(model[0]) is nn.Conv1d


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_wrapped_forward_keeps_its_rule_or_fails(kind):
    def wrapped(layer):
        forward = layer.forward
        layer.forward = lambda x: forward(x)
        return layer

    assert unit_gradients(wrapped(convert(unit_layer(kind), weight_rule=twice))) == (1, 2)
    early = convert(wrapped(unit_layer(kind)), weight_rule=twice)
    if kind is nn.Conv1d:  # PyTorch's forward leads to convgrad's _conv_forward
        assert unit_gradients(early) == (1, 2)
    else:
        with pytest.raises(RuntimeError, match="its forward was replaced"):
            unit_gradients(early)


@pytest.mark.parametrize("name", ["input_rule", "weight_rule", "bias_rule", "queue"])
def test_a_batch_norm_takes_no_rule(name):
    with pytest.raises(AttributeError, match="only a convolution takes it"):
        setattr(convert(nn.BatchNorm1d(2)), name, twice)


def _unit_with_rule():
    layer = nn.Conv1d(1, 1, 1, bias=False)
    return convert(layer, weight_rule=lambda grad: 2 * grad), torch.ones(1, 1, 1)


def test_a_rule_is_refused_where_another_derivative_would_take_its_place():
    layer, x = _unit_with_rule()
    with pytest.raises(RuntimeError, match="lose its rule"):
        call_for_per_sample_grads(layer)(x)
    with pytest.raises(RuntimeError, match="lost its rule"):
        make_fx(layer)(x)(x).sum().backward()
    assert make_fx(lambda x: torch.autograd.grad(layer(x).sum(), layer.weight)[0])(x)(x).item() == 2


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_rule_is_refused_for_a_scripted_function():
    scripted = torch.jit.trace(nn.functional.conv1d, (torch.ones(1, 1, 1), torch.ones(1, 1, 1)))

    class Scripted(nn.Conv1d):
        def forward(self, x):
            return scripted(x, self.weight)

    with pytest.raises(ValueError, match="TorchScript function"):
        convert(Scripted(1, 1, 1), weight_rule=lambda grad: grad)
