"""What all of convgrad's modules share: they meet the tools that know a module by its exact class."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn
from torch.compiler import is_compiling

from convgrad._torch.checks import REVERT_FIRST


class Converted(nn.Module):
    _convgrad_save: str | None = None  # a model may have a `save` of its own
    _keeps_layout = False  # whether its group and instance norms keep channels-last where PyTorch's do not

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is not None:  # preparing a model sets it on every module
            raise TypeError(
                f"torch.ao.quantization would leave convgrad's layers unquantised; {REVERT_FIRST}"
            )
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(f"TorchScript cannot compile convgrad's layers; {REVERT_FIRST}")

    def named_modules(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, nn.Module]]:
        """Opacus walks a model before it looks up any class, so it learns of convgrad's in time here,
        whichever of the two was imported first. Otherwise it would accept a batch norm."""
        if not is_compiling() and "opacus" in sys.modules:
            importlib.import_module("convgrad.nn._opacus").introduce(type(self))
        return super().named_modules(*arguments, **keywords)  # type: ignore[no-any-return]
