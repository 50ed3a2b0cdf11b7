"""Changes a module's class, and nothing else of it."""

from torch import nn
from torch.nn.utils import parametrize


def switch_class(module: nn.Module, replacement: type[nn.Module]) -> None:
    if parametrize.is_parametrized(module):  # its class is a generated one, with a property for each tensor
        replacement = type(type(module).__name__, (replacement,), dict(vars(type(module))))
    module.__class__ = replacement
