import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

class _Proto(Protocol):
    def SerializeToString(self) -> bytes: ...

_Path: TypeAlias = str | os.PathLike[str]
_Batch: TypeAlias = Mapping[str, ArrayLike | _SupportsDLPack]
_Arrays: TypeAlias = dict[str, NDArray[Any]]
_Data: TypeAlias = _Batch | _Path | Dataset | Iterable[_Batch]
_Loss: TypeAlias = (
    CrossEntropy | BinaryCrossEntropy | MSE | L1 | Huber | Output | Contrastive | Graph
)
_Rate: TypeAlias = float | Cosine | Linear | Step
_Groups: TypeAlias = Mapping[str, Mapping[str, float | Sequence[float]]]

__version__: str

class Error(Exception): ...
class UnknownName(Error, KeyError): ...

def set_threads(count: int) -> None: ...
def operators() -> dict[str, bool]: ...
def get_threads() -> int: ...
def instruction_set() -> str: ...
def load(
    model: _Path | bytes | _Proto,
    *,
    device: str = "cpu",
    conv: Mapping[str, str] | None = None,
    tf32: bool = False,
    class_names: Sequence[str] | None = None,
) -> Model: ...
def register_op(
    domain: str,
    name: str,
    fn: Callable[..., Symbol | Sequence[Symbol]],
    *,
    version: int = 1,
    dtypes: Iterable[DTypeLike] | None = None,
) -> None: ...
@overload
def call(
    op: str, /, *inputs: Symbol | ArrayLike | None, outputs: int, **attributes: Any
) -> list[Symbol]: ...
@overload
def call(op: str, /, *inputs: Symbol | ArrayLike | None, **attributes: Any) -> Symbol: ...

class Symbol:
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    def __neg__(self) -> Symbol: ...
    def __eq__(self, other: Symbol | ArrayLike, /) -> Symbol: ...  # type: ignore[override]
    def __ne__(self, other: Symbol | ArrayLike, /) -> Symbol: ...  # type: ignore[override]
    def __abs__(self) -> Symbol: ...
    def __add__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __radd__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __sub__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __rsub__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __mul__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __rmul__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __truediv__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __rtruediv__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __pow__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __rpow__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __matmul__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __rmatmul__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __lt__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __le__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __gt__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __ge__(self, other: Symbol | ArrayLike, /) -> Symbol: ...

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
    def replace_head(self, classes: int, *, seed: int = 0) -> None: ...
    @property
    def class_names(self) -> list[str]: ...
    def fit_head(self, data: _Path | Dataset, *, seed: int = 0) -> int: ...
    def read(
        self, data: _Path | Dataset, *, batch_size: int = 64, labels: str | None = None
    ) -> Iterator[_Arrays]: ...
    def tie(self, kept: str, copy: str) -> None: ...
    def save(self, path: _Path) -> None: ...
    def to_bytes(self) -> bytes: ...

class Dataset:
    def __init__(
        self,
        path: _Path,
        *,
        label: str | Sequence[str] | None = None,
        ignore: str | Sequence[str] | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        image_size: int | Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        flip: bool = False,
        crop: bool = False,
    ) -> None: ...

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

class Contrastive:
    def __init__(
        self,
        temperature: float = 0.05,
        *,
        pooling: str = "mean",
        output: str | None = None,
        labels: str = "labels",
    ) -> None: ...

class Graph:
    def __init__(self, model: _Path | bytes | _Proto) -> None: ...

class Cosine:
    def __init__(
        self, peak: float, steps: int | None = None, warmup: int = 0, final: float = 0.0
    ) -> None: ...

class Linear:
    def __init__(
        self, peak: float, steps: int | None = None, warmup: int = 0, final: float = 0.0
    ) -> None: ...

class Step:
    def __init__(self, peak: float, every: int, factor: float, warmup: int = 0) -> None: ...

class _Optimizer:
    @property
    def lr(self) -> Any: ...

class SGD(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.001,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        groups: _Groups | None = None,
    ) -> None: ...

class Adam(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        maximize: bool = False,
        groups: _Groups | None = None,
    ) -> None: ...

class AdamW(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        maximize: bool = False,
        groups: _Groups | None = None,
    ) -> None: ...

class RMSprop(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.01,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        maximize: bool = False,
        groups: _Groups | None = None,
    ) -> None: ...

class Adagrad(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.01,
        *,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        maximize: bool = False,
        groups: _Groups | None = None,
    ) -> None: ...

class Adadelta(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 1.0,
        *,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        maximize: bool = False,
        groups: _Groups | None = None,
    ) -> None: ...

class LAMB(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.001,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        groups: _Groups | None = None,
    ) -> None: ...

class Muon(_Optimizer):
    def __init__(
        self,
        lr: _Rate = 0.001,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        groups: _Groups | None = None,
    ) -> None: ...

class LoRA:
    def __init__(
        self, rank: int = 8, *, alpha: float = 16.0, targets: Sequence[str] | None = None
    ) -> None: ...

class AutoLossScale:
    def __init__(
        self,
        initial: float = 1.0,
        *,
        edge: float = 0.125,
        threshold: float = 1e-7,
        period: int = 1,
        track: str | Sequence[str] = "all",
    ) -> None: ...

class Trainer:
    lr: float
    def __init__(
        self,
        model: Model,
        *,
        loss: str | _Loss | Sequence[tuple[float, str | _Loss]] | None = "auto",
        optimizer: str | _Optimizer | None = None,
        trainable: Sequence[str] | None = None,
        frozen: Sequence[str] | None = None,
        seed: int = 0,
        precision: str = "fp32",
        loss_scale: float | str | AutoLossScale | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        lora: LoRA | None = None,
        memory_limit: float | None = None,
        distributed: bool = False,
        shard_optimizer: bool = False,
    ) -> None: ...
    def step(self, batch: _Batch, *, output_gradients: _Batch | None = None) -> float: ...
    def gradients(self, batch: _Batch, *, output_gradients: _Batch | None = None) -> _Arrays: ...
    def fit(
        self,
        data: _Data,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        validation: _Data | float | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        on_epoch: Callable[[dict[str, float]], object] | None = None,
        progress: bool = True,
        checkpoint: _Path | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        report: _Path | None = None,
        standardize: bool = True,
    ) -> list[dict[str, float]]: ...
    def evaluate(self, data: _Data, *, batch_size: int | None = None) -> dict[str, float]: ...
    def export(self, path: _Path) -> None: ...
    def save(self, path: _Path) -> None: ...
    def restore(self, path: _Path) -> None: ...
    def reset(self) -> None: ...
    @property
    def model(self) -> Model: ...
    @property
    def rank(self) -> int: ...
    @property
    def replicas(self) -> int: ...
    @property
    def trainable(self) -> list[str]: ...
    @property
    def steps(self) -> int: ...
    @property
    def nonfinite_steps(self) -> int: ...
    @property
    def skipped_steps(self) -> int: ...
    @property
    def loss_scale(self) -> float: ...
    @property
    def activation_bytes(self) -> int: ...
    @property
    def optimizer_bytes(self) -> int: ...
    @property
    def arena_bytes(self) -> int: ...
