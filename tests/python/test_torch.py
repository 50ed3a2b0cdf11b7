"""What is particular to PyTorch's tensors: autograd, special views and global flags."""

import warnings

import pytest
import torch
from torch.backends import cudnn

import convgrad as cg
from convgrad._arrays.torch import LIBRARY, PyTorch
from support.targets import every_device


class Legacy(torch.Tensor):
    """As in releases before 2.10, which have no exchange table."""

    __dlpack_c_exchange_api__ = None


def test_tensors_that_require_gradients_record_no_graph():
    x, w = torch.ones(1, 2, 5, requires_grad=True), torch.nn.Parameter(torch.ones(3, 2, 2))
    y = cg.conv(cg.lazy(x * 2, scale=x), w)
    assert type(y) is torch.Tensor
    assert not y.requires_grad
    assert (y == 8).all()


def test_out_spoils_a_tensor_saved_for_backward():
    out, leaf = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (leaf * out).sum()
    cg.conv_bias(torch.ones(1, 2, 3), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors():
    with torch.inference_mode():
        dy, out = torch.ones(1, 2, 3), torch.zeros(2)
        assert cg.conv_bias(dy, out=out).tolist() == [3, 3]
    assert cg.conv_bias(dy).tolist() == [3, 3]
    with pytest.raises(ValueError, match="out is an inference tensor"):
        cg.conv_bias(dy, out=out)


def test_negated_views():
    dy = torch.full((1, 2, 3), 1j).conj().imag
    assert dy.is_neg()
    assert cg.conv_bias(dy).tolist() == [-3, -3]
    with pytest.raises(ValueError, match="out is a negated view"):
        cg.conv_bias(torch.ones(1, 2, 3), out=dy[0, :, 0])


def test_tensors_without_memory_of_their_own_are_refused():
    with (
        torch._subclasses.FakeTensorMode(),
        pytest.raises(TypeError, match="grad_output has type FakeTensor"),
    ):
        cg.conv_bias(torch.ones(1, 2, 3))
    with pytest.raises(TypeError, match="grad_output cannot be read in place"):
        torch.vmap(cg.conv_bias)(torch.ones(2, 1, 2, 3))


@every_device
def test_tensors_without_an_exchange_table(target):
    dy = torch.arange(24.0, device=target.device, requires_grad=True).view(2, 3, 4)[:, :, 1::2]
    assert cg.conv_bias(dy.as_subclass(Legacy)).tolist() == dy.sum((0, 2)).tolist()


@pytest.fixture(params=[PyTorch(), LIBRARY], ids=["public", "as the layers read them"])
def gpu_defaults(request):
    """Reads the defaults of a tensor that is not on the CPU. The flags are restored after the test."""
    precisions = [(owner, owner.fp32_precision) for owner in (torch.backends, cudnn, cudnn.conv, cudnn.rnn)]
    with warnings.catch_warnings(action="error"):
        yield lambda: request.param.defaults(torch.empty(1, device="meta"))[:3]
    cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = True, False, False
    torch.use_deterministic_algorithms(False)
    for owner, precision in precisions:
        owner.fp32_precision = precision


def test_defaults_follow_the_global_flags(gpu_defaults):
    assert gpu_defaults() == (True, False, False)
    cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark = False, True, True
    assert gpu_defaults() == (False, True, True)
    cudnn.deterministic = False
    torch.use_deterministic_algorithms(True)
    assert gpu_defaults() == (False, True, True)


def test_defaults_follow_the_newer_precision_setting(gpu_defaults):
    cudnn.conv.fp32_precision = "ieee"
    assert not gpu_defaults()[0]
    cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = "tf32", "ieee"
    assert gpu_defaults()[0]
