"""Whether float32 work may use TF32. That is a setting, so an entry has it in its problem and not in its call."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from hotops.runtime.blas import may_use_tf32
from hotops.runtime.modes import convolutions_may_use_tf32
from hotops.tunableop import calls
from hotops.tuner.entry import Entry
from hotops.tuner.revision import OURS

_backends: Any = torch.backends


class Precision(NamedTuple):
    products: bool
    convolutions: bool

    @classmethod
    def current(cls) -> "Precision":
        return cls(may_use_tf32(), convolutions_may_use_tf32())

    def for_entry(self, entry: Entry) -> "Precision":
        """This one, changed as far as the entry needs."""
        tf32 = calls.names_dtype(entry, calls.TF32)
        if calls.is_gemm(entry):
            return self._replace(products=tf32)
        is_convolution = entry.operator.startswith("conv_") and entry.revision.startswith(OURS)
        if is_convolution and (tf32 or calls.names_dtype(entry, "float32")):
            return self._replace(convolutions=tf32)
        return self

    @contextmanager
    def applied(self) -> Iterator[None]:
        now, matmul = self.current(), _backends.cuda.matmul
        with ExitStack() as undo:
            if self.convolutions != now.convolutions:
                undo.enter_context(_kept(_backends.cudnn.conv))
                _backends.cudnn.conv.fp32_precision = "tf32" if self.convolutions else "ieee"
            if self.products != now.products:
                undo.enter_context(_kept(matmul))
                undo.enter_context(_kept(_backends.mkldnn.matmul))
                try:  # PyTorch has an old and a new switch, and TunableOp raises if they disagree
                    undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                    matmul.allow_tf32 = self.products
                except RuntimeError:  # they do already
                    matmul.fp32_precision = "tf32" if self.products else "ieee"
            yield


@contextmanager
def _kept(backend: Any) -> Iterator[None]:
    precision = backend.fp32_precision
    try:
        yield
    finally:
        backend.fp32_precision = "none"  # it may have been inherited, and then should be again
        if backend.fp32_precision != precision:
            backend.fp32_precision = precision
