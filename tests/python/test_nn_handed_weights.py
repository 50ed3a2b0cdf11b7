"""A weight that is handed to a converted module brings its layer's rule along, or the model is refused."""

import copy
import gc
import weakref
from collections import OrderedDict
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from convgrad.nn import convert, revert, route
from support.modules import twice

frozen_or_not = pytest.mark.parametrize("frozen", [False, True])


def same(child, weight):
    return weight


def flipped(child, weight):
    return weight.flip(2)


def adapted(child, weight):
    return weight.view(4, 4, 3) + (child.up @ child.down).view(4, 4, 3)


def assigned(child, weight):
    filters = torch.zeros(4, 4, 5)
    view = filters[:, :, 1:]
    filters[:, :, 1:4] = weight
    return view


def copied(child, weight):
    filters = torch.zeros(4, 4, 5)
    filters[:, :, 1:4].copy_(weight)
    return filters


def blurring(child, _):
    return child.blur.expand(4, 4, 3)


def fixed(child, _):
    return child.taps.expand(4, 4, 3)


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return (64 * weight.detach()).round() / 64

    @staticmethod
    def backward(ctx, grad):
        return grad


# What the parent makes of the weight, and what the child makes of that.
BY_CHILD = {
    "flipped": (same, flipped),
    "adapted": (same, adapted),
    "alias": (lambda *_: None, lambda child, _: child.aliases[0].flip(2)),
}
EAGER_ONLY = {
    "assigned": (same, assigned),
    "copied": (same, copied),
    "rounded": (same, lambda _, weight: Rounded.apply(weight)),
    "vmap": (same, lambda _, weight: torch.vmap(torch.sin)(weight)),
}
BY_PARENT = {
    "handed": (flipped, same),
    "handed and adapted": (flipped, adapted),
    "flattened": (lambda _, weight: 2 * weight.flatten(1), adapted),
    "matrix": (lambda _, weight: 2 * weight[:2, :, 0], lambda _, weight: weight[..., None]),
    "scaled": (lambda child, weight: weight * child.up[:, :1, None], same),
    "attribute": (lambda child, weight: setattr(child, "kept", 2 * weight), lambda child, _: child.kept),
    "stored": (lambda child, weight: vars(child).update(kept=2 * weight), lambda child, _: child.kept),
    "tap": (
        lambda _, weight: 2 * weight[:, :, 0],
        lambda child, tap: (tap + child.up @ child.up.T)[..., None],
    ),
    "filled": (copied, same),
    "copied to a buffer": (lambda child, weight: child.blur.copy_(weight[0, 0]), blurring),
    "copied to a parameter": (lambda child, weight: child.taps.copy_(weight[0, 0]), fixed),
    "added to a parameter": (lambda child, weight: child.taps.zero_()[1:].add_(weight[0, 0, 1:]), fixed),
    "registered": (lambda child, weight: child.register_buffer("blur", 2 * weight[0, 0]), blurring),
    "assigned to a buffer": (lambda child, weight: setattr(child, "blur", 2 * weight[0, 0]), blurring),
}
WAYS = {"same": (same, same)} | BY_CHILD | EAGER_ONLY | BY_PARENT
OTHER_FILTERS = {
    "buffer": (lambda *_: None, blurring),
    "parameter": (lambda *_: None, fixed),
    "handed buffer": (lambda child, _: child.blur.view(1, 1, 3), lambda _, blur: blur.repeat(4, 4, 1)),
    "constant": (lambda *_: None, lambda *_: torch.ones(4, 4, 2).cumsum(2)),
}
LIKE_THE_WEIGHT = {
    "plain attribute": (lambda *_: None, lambda child, _: 2 * child.window),
    "modulated": (
        lambda *_: torch.ones(2, 12),
        lambda child, style: (child.up @ (child.down * style)).view(4, 4, 3),
    ),
}


class Child(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(4, 2)), nn.Parameter(torch.randn(2, 12))
        self.register_buffer("blur", torch.ones(3))
        self.taps = nn.Parameter(torch.ones(3), requires_grad=False)
        self.aliases, self.window = [weight], torch.ones(4, 4, 2)

    def forward(self, x, given, options):
        return F.conv1d(x, options.finish(self, given))


class Parent(nn.Module):
    """It never names the weight, so convert leaves it as it is."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv1d(4, 4, 3)
        self.child = Child(self.layer.weight)

    def forward(self, x, options):
        return options.call(self.child, x, options.start(self.child, next(self.parameters())), options)


class NamingParent(Parent):
    def forward(self, x, options):
        return options.call(self.child, x, options.start(self.child, self.layer.weight), options)


def called(module, *arguments):
    return module(*arguments)


def in_route(module, *arguments):
    with route():
        return module(*arguments)


def after_a_break(module, *arguments):
    torch._dynamo.graph_break()
    return module(*arguments)


def compiled(model, fullgraph=True):
    torch.compiler.reset()
    gc.collect()  # the compiler traces through every living layer that has a rule
    return torch.compile(model, backend="eager", fullgraph=fullgraph)


def with_rule(model, frozen):
    convert(model, input_rule=twice, where=lambda name, _: name == "layer")
    model.layer.requires_grad_(not frozen)
    return model


def check(steps, frozen, factor, kind=Parent, call=called, wrap=lambda model: model):
    """`factor` is what the input's gradient is multiplied by, or None for a refusal."""
    model, x = kind(), torch.randn(2, 4, 9, requires_grad=True)
    options = SimpleNamespace(start=steps[0], finish=steps[1], call=called)
    (plain,) = torch.autograd.grad(model(x, options).sum(), x)
    model.child.blur = torch.ones(3)  # without the graph of what was written to them
    model.child.taps = nn.Parameter(torch.ones(3), requires_grad=False)
    options.call = call
    with nullcontext() if factor else pytest.raises(RuntimeError, match=r"lose its rule|layer's rules there"):
        wrap(with_rule(model, frozen))(x, options).sum().backward()
    if factor:
        assert_close(x.grad, factor * plain)


@frozen_or_not
@pytest.mark.parametrize("call", [called, in_route, partial(checkpoint, use_reentrant=False)])
@pytest.mark.parametrize("way", WAYS)
def test_only_what_unread_code_computes_from_a_frozen_weight_is_refused(way, call, frozen):
    check(WAYS[way], frozen, None if frozen and way in BY_PARENT else 2, call=call)
    check(WAYS[way], frozen, 2, NamingParent, call)


@pytest.mark.parametrize("way", WAYS)
def test_a_route_around_the_model_follows_a_frozen_weight(way):
    check(WAYS[way], True, 2, wrap=lambda model: partial(in_route, model))


def test_a_route_around_a_checkpointed_model():
    def wrap(model):
        return partial(in_route, partial(checkpoint, model, use_reentrant=False))

    check(WAYS["handed"], True, 2, wrap=wrap)


@frozen_or_not
@pytest.mark.parametrize("kind", [Parent, NamingParent])
@pytest.mark.parametrize("way", ["same", "flipped", "handed", "flattened", "scaled"])
def test_a_reentrant_checkpoint_detaches_what_it_is_handed(way, kind, frozen):
    is_known = way == "same" or (way == "flipped" and not frozen)
    check(WAYS[way], frozen, 2 if is_known else None, kind, partial(checkpoint, use_reentrant=True))


@frozen_or_not
@pytest.mark.parametrize("way", ["flipped", "assigned", "copied", "rounded", "handed"])
def test_compiled(way, frozen):
    check(WAYS[way], frozen, 2 if way in BY_CHILD else None, wrap=compiled)


@pytest.mark.parametrize(
    "way", ["handed", "matrix", "attribute", "stored", "tap", "registered", "copied to a parameter"]
)
def test_a_frozen_filter_that_crosses_a_break(way):
    check(WAYS[way], True, None, call=after_a_break, wrap=partial(compiled, fullgraph=False))


@pytest.mark.parametrize("way", ["handed", "matrix", "tap", "registered"])
def test_an_eager_parent_hands_a_frozen_filter_to_a_compiled_child(way):
    check(WAYS[way], True, 2, NamingParent, lambda child, *arguments: compiled(child)(*arguments))


@frozen_or_not
def test_a_child_that_was_compiled_for_another_filter(frozen):
    model, x = with_rule(Parent(), frozen), torch.randn(2, 4, 9, requires_grad=True)
    child = compiled(model.child)
    options = SimpleNamespace(start=flipped, finish=same, call=lambda _, *arguments: child(*arguments))
    child(x, torch.ones(4, 4, 3, requires_grad=not frozen).flip(2), options).sum().backward()
    with pytest.raises(RuntimeError, match="layer's rules there"):
        model(x, options)


@frozen_or_not
@pytest.mark.parametrize("way", ["alias", "handed"])
def test_exported(way, frozen):
    class Closed(Parent):
        def forward(self, x):
            return super().forward(x, SimpleNamespace(start=WAYS[way][0], finish=WAYS[way][1], call=called))

    with pytest.raises(RuntimeError, match="rule"):
        torch.export.export(with_rule(Closed(), frozen), (torch.randn(2, 4, 9),))


@pytest.mark.parametrize("way", OTHER_FILTERS)
def test_other_filters_beside_a_frozen_layer(way):
    check(OTHER_FILTERS[way], True, 1)
    check(OTHER_FILTERS[way], True, 1, call=after_a_break, wrap=partial(compiled, fullgraph=False))


def reloaded(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    return model


@pytest.mark.parametrize("wrap", [reloaded, copy.deepcopy, lambda model: model.double().float()])
@pytest.mark.parametrize("way", ["buffer", "parameter"])
def test_a_tensor_stays_its_modules_own(way, wrap):
    check(OTHER_FILTERS[way], True, 1, wrap=wrap)


@pytest.mark.parametrize("wrap", [lambda model: model, copy.deepcopy, compiled, reloaded])
def test_a_parameter_that_is_frozen_after_convert_and_then_written_to(wrap):
    def write(child, weight):
        child.up.copy_(weight[:, :2, 0])

    model, x = (
        wrap(with_rule(Parent(), False).requires_grad_(False)),
        torch.randn(2, 4, 9, requires_grad=True),
    )
    options = SimpleNamespace(
        start=write, finish=lambda child, _: child.up.repeat(1, 2)[..., None], call=called
    )
    with pytest.raises(RuntimeError, match=r"lose its rule|layer's rules there"):
        model(x, options).sum().backward()


def test_a_compiled_child_whose_parameter_is_written_to_later():
    model, x = with_rule(Parent(), True), torch.randn(2, 4, 9, requires_grad=True)
    child = compiled(model.child)
    options = SimpleNamespace(start=same, finish=fixed, call=lambda _, *arguments: child(*arguments))
    model(x, options).sum().backward()
    options.start = WAYS["copied to a parameter"][0]
    with pytest.raises(RuntimeError, match="layer's rules there"):
        model(x, options)


def test_layers_with_rules_that_are_trained_and_frozen_in_turn():
    class Functional(nn.Module):
        def __init__(self):
            super().__init__()
            self.filters = nn.Parameter(torch.randn(4, 4, 3))

        def forward(self, x):
            return F.conv1d(x, self.filters / 2)

    model, x = nn.Sequential(Functional(), Functional()), torch.randn(2, 4, 9, requires_grad=True)
    optimizer = torch.optim.SGD(convert(model, rule=lambda grad, _: 2 * grad).parameters(), 1e-3)
    for trains in (True, False, True, False):
        plain = revert(copy.deepcopy(model.requires_grad_(trains)))
        x.grad = None
        model(x).sum().backward()
        assert_close(x.grad, 4 * torch.autograd.grad(plain(x).sum(), x)[0])
        optimizer.step()


def test_a_shallow_copy_of_a_module_with_a_written_buffer():
    way = WAYS["copied to a buffer"]
    check(way, True, None, call=lambda child, *arguments: copy.copy(child)(*arguments))


def test_a_rule_that_is_set_as_an_attribute_trusts_other_parameters():
    model, x = Parent(), torch.randn(2, 4, 9, requires_grad=True)
    model.taps = nn.Parameter(torch.empty(4, 4, 3).normal_())
    nn.init.ones_(model.taps)
    convert(model).requires_grad_(False).layer.input_rule = twice
    model(x, SimpleNamespace(start=lambda *_: model.taps, finish=same, call=called)).sum().backward()
    assert_close(x.grad, F.conv_transpose1d(torch.ones(2, 4, 7), model.taps))


def test_replaced_parameters_are_freed():
    model = with_rule(nn.Sequential(OrderedDict(layer=nn.Conv1d(4, 4, 3), head=nn.Linear(7, 2))), False)
    old = [weakref.ref(each) for each in model.parameters()]
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert not any(each() is not None for each in old)


def test_a_frozen_layer_that_is_loaded_after_convert():
    class Tied(Parent):
        def __init__(self):
            super().__init__()
            self.other = nn.Conv1d(4, 4, 3).requires_grad_(False)
            self.child.aliases = [self.other.weight]

    check(WAYS["alias"], True, 1, Tied, wrap=reloaded)


@frozen_or_not
@pytest.mark.parametrize("change", [nn.Module.float, lambda child: child.load_state_dict({}, strict=False)])
def test_a_written_buffer_does_not_become_its_modules_own(change, frozen):
    def write(child, weight):
        child.blur = 2 * weight[0, 0]
        change(child)

    check((write, blurring), frozen, None if frozen else 2)


def test_buffers_can_still_be_swapped():
    child, other = with_rule(Parent(), True).child, torch.zeros(3)
    torch.utils.swap_tensors(child.blur, other)
    assert other.all()


@frozen_or_not
@pytest.mark.parametrize("name", ["blur", "up"])
def test_a_filter_that_stands_in_for_a_modules_own(name, frozen):
    class Replacing(Parent):
        def forward(self, x, options):
            return torch.func.functional_call(
                self.child, {name: 2 * next(self.parameters())}, (x, None, options)
            )

    check((None, lambda child, _: getattr(child, name)), frozen, None if frozen else 2, Replacing)


@frozen_or_not
def test_an_attribute_named_as_a_pruned_weight(frozen):
    def store(child, weight):
        child.weight_gain = child.up
        vars(child).update(weight=2 * weight)

    check((store, lambda child, _: vars(child)["weight"]), frozen, None if frozen else 2)


@frozen_or_not
@pytest.mark.parametrize("before", [nn.Identity(), nn.Conv1d(4, 4, 1)])
def test_a_filter_that_also_scales_a_smaller_input(before, frozen):
    class Scaling(Child):
        def forward(self, x, given, options):
            return F.conv1d(self.before(x[:1]) / given.norm(), given)

    def make():
        model = Parent()
        model.child = Scaling(None)
        model.child.before = copy.deepcopy(before)
        return model

    check(WAYS["handed"], frozen, None if frozen else 2, make)


@pytest.mark.parametrize("way", LIKE_THE_WEIGHT)
def test_a_filter_that_only_a_route_can_tell_from_a_frozen_weight(way):
    check(LIKE_THE_WEIGHT[way], False, 1)
    check(LIKE_THE_WEIGHT[way], True, None)
    check(LIKE_THE_WEIGHT[way], True, 1, wrap=lambda model: partial(in_route, model))


@pytest.mark.parametrize("way", ["flipped", "handed", "alias"])
def test_a_layer_that_is_frozen_within_a_route(way):
    def wrap(model):
        def run(*arguments):
            with route():
                return model.requires_grad_(False)(*arguments)

        return run

    check(WAYS[way], False, 2, wrap=wrap)


def test_another_method_that_names_the_weight():
    class Decoder(Parent):
        def decode(self, x, options):
            self.child.blur = self.layer.weight.flip(2)
            return self.child(x, None, options)

        def forward(self, x, options):
            return self.decode(x, options)

    check((None, lambda child, _: child.blur), True, 2, Decoder, wrap=lambda model: model.decode)


def test_a_parent_that_keeps_what_it_computed():
    class Keeping(Parent):
        def forward(self, x, options):
            self.kept = next(self.parameters()).flip(2)
            return self.child(x, self.kept, options)

    check(WAYS["same"], True, None, Keeping)


def test_a_parents_buffer_that_a_function_writes_to():
    class Holding(Parent):
        def __init__(self):
            super().__init__()
            self.register_buffer("taps", torch.ones(4, 4, 3))

        def forward(self, x, options):
            return self.child(x, options.start(self.taps, next(self.parameters())), options)

    check((lambda taps, _: taps, same), True, 1, Holding)
    check((lambda taps, weight: taps.copy_(weight.data), same), True, None, Holding)


@pytest.mark.parametrize("attention", [nn.Linear(9, 1), nn.Conv1d(4, 4, 9)])
def test_a_filter_that_attends_to_its_input(attention):
    class Dynamic(Child):
        def forward(self, x, given, options):
            return F.conv1d(x, adapted(self, torch.ones(48)) * (self.attention(x) / 30).softmax(1).mean(0))

    def make():
        model = Parent()
        model.child = Dynamic(None)
        model.child.attention = attention
        return model

    check(WAYS["same"], True, 1, make)


def _stepped(child, weight):
    (grad,) = torch.autograd.grad((weight.sum() * child.up).sum(), child.up)
    return (child.up - grad)[..., None].repeat(1, 2, 1)


def _masked(child, weight):
    return (weight > 0) * (child.up @ child.down).view(4, 4, 3)


@frozen_or_not
@pytest.mark.parametrize("step", [_stepped, _masked])
def test_a_gradient_or_a_mask_is_not_the_weight(step, frozen):
    check((step, same), frozen, 1, wrap=lambda model: partial(in_route, model))


def test_a_compiled_layer_that_rounds_its_own_weight():
    class Quantized(nn.Conv1d):
        def forward(self, x):
            return F.conv1d(x, Rounded.apply(self.weight))

    model, x = nn.Sequential(Quantized(4, 4, 3), Quantized(4, 4, 3)), torch.randn(2, 4, 9, requires_grad=True)
    (plain,) = torch.autograd.grad(model(x).sum(), x)
    compiled(convert(model, rule=lambda grad, _: 2 * grad))(x).sum().backward()
    assert_close(x.grad, 4 * plain)


def test_a_route_keeps_no_weight_alive():
    model = with_rule(Parent(), False)
    with route():
        model.layer(torch.randn(2, 4, 9)).sum().backward()
        (model.layer.weight * model.layer.weight.grad).norm()
    weight = weakref.ref(model.layer.weight)
    del model
    gc.collect()
    assert weight() is None


def test_another_models_frozen_layer_is_not_suspected():
    other = with_rule(Parent(), True)
    check((lambda *_: torch.ones(4, 4, 3), same), False, 1)
    del other
