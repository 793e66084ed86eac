import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

class _Proto(Protocol):
    def SerializeToString(self) -> bytes: ...

_Path: TypeAlias = str | os.PathLike[str]
_Batch: TypeAlias = Mapping[str, ArrayLike | _SupportsDLPack]
_Arrays: TypeAlias = dict[str, NDArray[Any]]
_Data: TypeAlias = _Batch | _Path | Iterable[_Batch]
_Loss: TypeAlias = CrossEntropy | BinaryCrossEntropy | MSE | L1 | Huber | Output

__version__: str

class Error(Exception): ...
class UnknownName(Error, KeyError): ...

def set_threads(count: int) -> None: ...
def get_threads() -> int: ...
def instruction_set() -> str: ...
def load(model: _Path | bytes | _Proto, *, device: str = "cpu") -> Model: ...

class ValueInfo:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> np.dtype[Any] | None: ...
    @property
    def shape(self) -> list[int | str | None] | None: ...

class Weights(Mapping[str, NDArray[Any]]):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[str]: ...
    def __getitem__(self, name: str, /) -> NDArray[Any]: ...
    def __setitem__(self, name: str, value: ArrayLike | _SupportsDLPack, /) -> None: ...
    def update(self, values: _Batch) -> None: ...

class Model:
    @property
    def inputs(self) -> list[ValueInfo]: ...
    @property
    def outputs(self) -> list[ValueInfo]: ...
    @property
    def parameters(self) -> Weights: ...
    @parameters.setter
    def parameters(self, values: _Batch) -> None: ...
    @property
    def state(self) -> Weights: ...
    @state.setter
    def state(self, values: _Batch) -> None: ...
    def run(self, inputs: _Batch, *, outputs: Sequence[str] | None = None) -> _Arrays: ...
    def vjp(
        self, inputs: _Batch, output_gradients: _Batch, *, wrt: Sequence[str] | None = None
    ) -> _Arrays: ...
    def save(self, path: _Path) -> None: ...
    def to_bytes(self) -> bytes: ...

class CrossEntropy:
    def __init__(
        self,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        weight: ArrayLike | None = None,
        axis: int | None = None,
        shift: int = 0,
        output: str | None = None,
        labels: str = "labels",
    ) -> None: ...

class BinaryCrossEntropy:
    def __init__(self, *, output: str | None = None, labels: str = "labels") -> None: ...

class MSE:
    def __init__(self, *, output: str | None = None, labels: str = "labels") -> None: ...

class L1:
    def __init__(self, *, output: str | None = None, labels: str = "labels") -> None: ...

class Huber:
    def __init__(
        self, *, delta: float = 1.0, output: str | None = None, labels: str = "labels"
    ) -> None: ...

class Output:
    def __init__(self, name: str) -> None: ...

class SGD:
    def __init__(
        self,
        lr: float = 0.001,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
    ) -> None: ...
    @property
    def lr(self) -> float: ...

class Adam:
    def __init__(
        self,
        lr: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        maximize: bool = False,
    ) -> None: ...
    @property
    def lr(self) -> float: ...

class AdamW:
    def __init__(
        self,
        lr: float = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        maximize: bool = False,
    ) -> None: ...
    @property
    def lr(self) -> float: ...

class Trainer:
    lr: float
    def __init__(
        self,
        model: Model,
        *,
        loss: str | _Loss | None = "auto",
        optimizer: str | SGD | Adam | AdamW = "adamw",
        trainable: Sequence[str] | None = None,
        frozen: Sequence[str] | None = None,
        seed: int = 0,
    ) -> None: ...
    def step(self, batch: _Batch, *, output_gradients: _Batch | None = None) -> float: ...
    def gradients(self, batch: _Batch, *, output_gradients: _Batch | None = None) -> _Arrays: ...
    def fit(
        self,
        data: _Data,
        *,
        epochs: int = 1,
        batch_size: int = 64,
        validation: _Data | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        on_epoch: Callable[[dict[str, float]], object] | None = None,
        progress: bool = True,
    ) -> list[dict[str, float]]: ...
    def evaluate(self, data: _Data, *, batch_size: int = 64) -> dict[str, float]: ...
    def export(self, path: _Path) -> None: ...
    def reset(self) -> None: ...
    @property
    def model(self) -> Model: ...
    @property
    def trainable(self) -> list[str]: ...
    @property
    def steps(self) -> int: ...
