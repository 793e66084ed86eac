# `make generated` writes this file from python/bindings.
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, overload, type_check_only

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

@type_check_only
class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...

@type_check_only
class SupportsSerialize(Protocol):
    def SerializeToString(self) -> bytes: ...

__version__: str
__all__ = [
    "L1",
    "LAMB",
    "MSE",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AutoLossScale",
    "AutomaticLoss",
    "BinaryCrossEntropy",
    "Contrastive",
    "Cosine",
    "CrossEntropy",
    "Dataset",
    "Detection",
    "Error",
    "Graph",
    "Huber",
    "Linear",
    "Lion",
    "LoRA",
    "Loss",
    "Model",
    "Muon",
    "Optimizer",
    "Output",
    "RMSprop",
    "Ranking",
    "Schedule",
    "Segmentation",
    "Step",
    "Symbol",
    "Tokenizer",
    "Trainer",
    "UnknownName",
    "ValueInfo",
    "Weights",
    "__version__",
    "call",
    "get_threads",
    "instruction_set",
    "load",
    "operators",
    "register_op",
    "set_threads",
]

class Error(Exception):
    """Any failure of onnxgrad."""

class UnknownName(Error, KeyError):
    """A name that is not a weight's."""

def set_threads(count: int) -> None:
    """Sets the number of threads.

    Args:
        count: 0 restores the default.
    """

def get_threads() -> int:
    """The number of threads. By default, the cores that the process may use."""

def instruction_set() -> str:
    """The instruction set that kernels use, such as avx2."""

class Weights(Mapping[str, NDArray[Any]]):
    """A model's weights by name. Reading one gives a read-only copy."""
    def __len__(self) -> int:
        """How many there are."""

    def __iter__(self) -> Iterator[str]:
        """Their names."""

    def __getitem__(self, name: str) -> NDArray[Any]:
        """A read-only copy, in the file's shape.

        Args:
            name: The weight's name.
        """

    def __setitem__(self, name: str, value: ArrayLike | SupportsDLPack) -> None:
        """Replaces one.

        Args:
            name: The weight's name.
            value: Of the same shape.
        """

    def update(self, values: Mapping[str, ArrayLike | SupportsDLPack]) -> None:
        """Replaces all of these, or none.

        Args:
            values: New values, by name.
        """

class ValueInfo:
    """What the file declares about an input or output."""
    @property
    def name(self) -> str:
        """The tensor's name."""

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """Its element type, if that is declared."""

    @property
    def shape(self) -> list[int | str | None] | None:
        """Each axis is a size, a name, or None if it is left open."""

class Model:
    """An ONNX model and its weights. `load` makes one."""
    @property
    def parameters(self) -> Weights:
        """The weights that can be trained."""

    @parameters.setter
    def parameters(self, values: Mapping[str, ArrayLike | SupportsDLPack]) -> None:
        """The weights that can be trained."""

    @property
    def state(self) -> Weights:
        """The parameters, and all else that training changes."""

    @state.setter
    def state(self, values: Mapping[str, ArrayLike | SupportsDLPack]) -> None:
        """The parameters, and all else that training changes."""

    @property
    def inputs(self) -> list[ValueInfo]:
        """Without those that are also initializers."""

    @property
    def outputs(self) -> list[ValueInfo]:
        """As the file declares them."""

    @property
    def class_names(self) -> list[str]:
        """In the order of its outputs, if the file names them or it was trained on named
        classes.
        """

    def run(
        self,
        inputs: Mapping[str, ArrayLike | SupportsDLPack],
        *,
        outputs: str | Sequence[str] | None = None,
    ) -> dict[str, NDArray[Any]]:
        """Runs the graph exactly as the file says.

        Args:
            inputs: An array for each input.
            outputs: Any tensors, by name. By default, the model's outputs.
        """

    def vjp(
        self,
        inputs: Mapping[str, ArrayLike | SupportsDLPack],
        output_gradients: Mapping[str, ArrayLike | SupportsDLPack],
        *,
        wrt: str | Sequence[str] | None = None,
    ) -> dict[str, NDArray[Any]]:
        """The gradients of `run`, as a vector-Jacobian product.

        Args:
            inputs: An array for each input.
            output_gradients: The gradients that arrive at the named tensors.
            wrt: Float inputs and initializers. By default, the parameters.
        """

    def tie(self, kept: str, copy: str) -> None:
        """Makes one weight of two that are equal, or each other's transpose.

        Args:
            kept: The one that is trained.
            copy: The one that is then computed from it.
        """

    def replace_head(self, classes: int, *, seed: int = 0) -> None:
        """Gives the last layer new weights, or puts a pooled head on a backbone.

        Args:
            classes: How many outputs it gets.
            seed: Fixes the new weights.
        """

    def fit_head(self, data: str | os.PathLike[str] | Dataset, *, seed: int = 0) -> int:
        """Gives it the head that the data needs, if it lacks that. Returns the number of
        outputs if so, and else 0.

        Args:
            data: A file or a folder.
            seed: Fixes the new weights.
        """

    def read(
        self,
        data: str | os.PathLike[str] | Dataset,
        *,
        batch_size: int = 64,
        labels: str | None = None,
    ) -> Iterator[dict[str, NDArray[Any]]]:
        """One pass over the data in its own order, in batches as this model takes them.

        Args:
            data: A file or a folder.
            batch_size: The samples in a batch.
            labels: With a key for them, the batches have labels too.
        """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the same graph with today's weights.

        Args:
            path: An .onnx file, or a folder.
        """

    def to_bytes(self) -> bytes:
        """What `save` would write."""

    @property
    def tokenizer(self) -> Tokenizer:
        """From the files beside the model."""

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        on_text: Callable[[str], object] | None = None,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> str:
        """A language model's reply.

        Args:
            prompt: A text, which is a user's turn if there is a chat template, or messages.
            on_text: Gets each piece of the reply as it is made.
            max_tokens: The most tokens of the reply. It must be at least 0.
            temperature: Above 0, tokens are sampled, and else the likeliest is taken. It
                must be at least 0.
            top_k: Sample only from this many of the likeliest tokens. It must be at least
                1.
            top_p: Sample only from the likeliest tokens whose probabilities add up to this.
                It must be positive and at most 1.
            seed: Fixes the sampling.
        """

    def predict(
        self,
        data: Mapping[str, ArrayLike | SupportsDLPack]
        | str
        | os.PathLike[str]
        | Dataset
        | tuple[Any, ...]
        | ArrayLike
        | Iterable[Any],
        *,
        threshold: float | None = None,
    ) -> list[dict[str, Any]]:
        """For each sample, in order: "input", and then "label" and "score", or one of "value",
        "embedding", "boxes" and "mask".

        Args:
            data: What `fit` takes, with or without labels. Also one image, a folder of
                them, or a list of paths or texts.
            threshold: The least score of a box, or of one of several labels. By default,
                0.5, or 0.25 for YOLO's boxes. It must be from 0 to 1.
        """

class Tokenizer:
    """Turns text into token ids, and back."""
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Reads a tokenizer.json, and the settings and chat template beside it.

        Args:
            path: A folder that holds a tokenizer.json, or that file.
        """

    def encode(
        self, text: str, pair: str | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        """The token ids of a text. They are never padded or cut.

        Args:
            text: Any text.
            pair: A second text, for a model that takes pairs.
            add_special_tokens: Add those that the file puts around a text.
        """

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """The text of token ids.

        Args:
            ids: As `encode` gives them.
            skip_special_tokens: Leave out those such as the end of a text.
        """

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """The text that the chat template gives.

        Args:
            messages: Each with a "role" and a "content".
            add_generation_prompt: End with the start of an assistant's turn.
            **variables: Other variables of the template, such as `tools`.
        """

    def __len__(self) -> int:
        """The largest id, plus one."""

def operators() -> dict[str, bool]:
    """Each operator that can be lowered, and whether a gradient passes through it."""

def load(
    model: str | os.PathLike[str] | bytes | SupportsSerialize,
    *,
    conv: Mapping[str, str] | None = None,
    device: str = "cpu",
    tf32: bool = False,
    class_names: str | Sequence[str] | None = None,
    task: str = "auto",
    max_memory: float | str | None = None,
) -> Model:
    """Loads an ONNX model.

    Args:
        model: An .onnx file, a folder that holds one, bytes, or an onnx.ModelProto.
        conv: "partials" is "float" or "half", and "algorithm" is "auto" or "direct".
        device: cpu, cuda, or such as cuda:1.
        tf32: Let a GPU round the float32 operands of matmuls and convolutions to 11
            bits.
        class_names: The class of each output, where the file does not say.
        task: What the model is to do, where it or its data would mislead. One of
            "auto", "language-model", "seq2seq", "embedding", "classification", "multi-
            label", "regression", "segmentation" and 1 more.
        max_memory: The most memory for the whole process, such as 6GiB. By default,
            what the machine or its cgroup has free.
    """

class Symbol:
    """A tensor inside an operator's definition."""
    @property
    def dtype(self) -> np.dtype[Any]:
        """Its element type."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Its sizes, which are always known."""

    def __ne__(self, other: Symbol | ArrayLike, /) -> Symbol: ...  # type: ignore[override]
    def __neg__(self) -> Symbol: ...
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
    def __eq__(self, other: Symbol | ArrayLike, /) -> Symbol: ...  # type: ignore[override]
    def __lt__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __le__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __gt__(self, other: Symbol | ArrayLike, /) -> Symbol: ...
    def __ge__(self, other: Symbol | ArrayLike, /) -> Symbol: ...

@overload
def call(
    op: str, /, *inputs: Symbol | ArrayLike | None, outputs: int, **attributes: Any
) -> list[Symbol]: ...
@overload
def call(op: str, /, *inputs: Symbol | ArrayLike | None, **attributes: Any) -> Symbol:
    """Applies an ONNX operator, within an operator's definition.

    Args:
        op: Its name, such as "Relu".
        inputs: At least one must be a Symbol. None leaves an optional one out.
        attributes: The operator's. With `outputs=n`, a list of n Symbols is returned.
    """

def register_op(
    domain: str,
    name: str,
    fn: Callable[..., Symbol | Sequence[Symbol]],
    *,
    version: int = 1,
    dtypes: Iterable[DTypeLike] | None = None,
) -> None:
    """Adds an operator, whose gradient follows from its definition.

    Args:
        domain: Its domain in ONNX files.
        name: Its type in ONNX files.
        fn: Gets the inputs as Symbols, and the attributes as keywords.
        version: The first version of the domain that has this definition.
        dtypes: The element types that it takes. By default, any.
    """

class Optimizer:
    """The base of all optimizers, such as AdamW."""

class Schedule:
    """The base of Cosine, Linear and Step, which an optimizer takes as its lr."""

class Loss:
    """The base of the losses that have plain options, such as CrossEntropy."""

@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, as in PyTorch.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        betas: How much of each of its two running means is kept. It must be at least 0
            and below 1.
        eps: Keeps a divisor away from zero. It must be at least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        amsgrad: Divide by the largest second moment so far.
        maximize: Raise the loss, and not lower it.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.001, kw_only=False)
    betas: tuple[float, float] = field(default=(0.9, 0.999), kw_only=True)
    eps: float = field(default=1e-08, kw_only=True)
    weight_decay: float = field(default=0.01, kw_only=True)
    amsgrad: bool = field(default=False, kw_only=True)
    maximize: bool = field(default=False, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, as in PyTorch.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        betas: How much of each of its two running means is kept. It must be at least 0
            and below 1.
        eps: Keeps a divisor away from zero. It must be at least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        amsgrad: Divide by the largest second moment so far.
        maximize: Raise the loss, and not lower it.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.001, kw_only=False)
    betas: tuple[float, float] = field(default=(0.9, 0.999), kw_only=True)
    eps: float = field(default=1e-08, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    amsgrad: bool = field(default=False, kw_only=True)
    maximize: bool = field(default=False, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as in PyTorch.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        momentum: How much of the last direction is kept. It must be at least 0.
        dampening: How much of each gradient is left out of the momentum. It must be at
            least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        nesterov: Use Nesterov's look-ahead momentum.
        maximize: Raise the loss, and not lower it.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.001, kw_only=False)
    momentum: float = field(default=0.0, kw_only=True)
    dampening: float = field(default=0.0, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    nesterov: bool = field(default=False, kw_only=True)
    maximize: bool = field(default=False, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class RMSprop(Optimizer):
    """RMSprop, as in PyTorch.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        alpha: How much of the running mean of squares is kept. It must be from 0 to 1.
        eps: Keeps a divisor away from zero. It must be at least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        momentum: How much of the last direction is kept. It must be at least 0.
        centered: Divide by the deviation, and not by the root mean square.
        maximize: Raise the loss, and not lower it.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.01, kw_only=False)
    alpha: float = field(default=0.99, kw_only=True)
    eps: float = field(default=1e-08, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    momentum: float = field(default=0.0, kw_only=True)
    centered: bool = field(default=False, kw_only=True)
    maximize: bool = field(default=False, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Adagrad, as in PyTorch.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        lr_decay: The rate is divided by 1 + lr_decay * updates. It must be at least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        initial_accumulator_value: Where the sum of squares starts. It must be at least
            0.
        eps: Keeps a divisor away from zero. It must be at least 0.
        maximize: Raise the loss, and not lower it.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.01, kw_only=False)
    lr_decay: float = field(default=0.0, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    initial_accumulator_value: float = field(default=0.0, kw_only=True)
    eps: float = field(default=1e-10, kw_only=True)
    maximize: bool = field(default=False, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class Adadelta(Optimizer):
    """Adadelta, as in PyTorch.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        rho: How much of its running means of squares is kept. It must be from 0 to 1.
        eps: Keeps a divisor away from zero. It must be at least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        maximize: Raise the loss, and not lower it.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=1.0, kw_only=False)
    rho: float = field(default=0.9, kw_only=True)
    eps: float = field(default=1e-06, kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    maximize: bool = field(default=False, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class LAMB(Optimizer):
    """As in its paper: AdamW's direction, scaled for each tensor to the size of the
    weight.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        betas: How much of each of its two running means is kept. It must be at least 0
            and below 1.
        eps: Keeps a divisor away from zero. It must be at least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.001, kw_only=False)
    betas: tuple[float, float] = field(default=(0.9, 0.999), kw_only=True)
    eps: float = field(default=1e-06, kw_only=True)
    weight_decay: float = field(default=0.01, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class Muon(Optimizer):
    """Muon, as in PyTorch. A conv weight counts as a matrix of its first axis by the rest,
    and a vector gets AdamW.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        momentum: How much of the last direction is kept. It must be at least 0.
        nesterov: Use Nesterov's look-ahead momentum.
        ns_coefficients: Of the Newton-Schulz polynomial.
        eps: Keeps a divisor away from zero. It must be at least 0.
        ns_steps: The rounds of Newton-Schulz iteration. It must be from 0 to 99.
        adjust_lr_fn: How the rate follows a matrix's shape, by default as originally.
            One of "original", "match_rms_adamw".
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.001, kw_only=False)
    weight_decay: float = field(default=0.1, kw_only=True)
    momentum: float = field(default=0.95, kw_only=True)
    nesterov: bool = field(default=True, kw_only=True)
    ns_coefficients: tuple[float, float, float] = field(
        default=(3.4445, -4.775, 2.0315), kw_only=True
    )
    eps: float = field(default=1e-07, kw_only=True)
    ns_steps: int = field(default=5, kw_only=True)
    adjust_lr_fn: str | None = field(default=None, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class Lion(Optimizer):
    """Lion, as in its paper: steps by the sign of the momentum, with half of Adam's state.

    Args:
        lr: The learning rate, or the peak of its schedule. It must be at least 0.
        betas: How much of each of its two running means is kept. It must be at least 0
            and below 1.
        weight_decay: The strength of the pull towards zero. It must be at least 0.
        groups: Other options for the weights that a glob pattern matches. A later
            pattern overrides an earlier.
    """

    lr: float | Schedule = field(default=0.0001, kw_only=False)
    betas: tuple[float, float] = field(default=(0.9, 0.99), kw_only=True)
    weight_decay: float = field(default=0.0, kw_only=True)
    groups: Mapping[str, Mapping[str, float | Sequence[float]]] | None = field(
        default=None, kw_only=True
    )

@dataclass(frozen=True)
class Cosine(Schedule):
    """A warm-up, and then half a cosine from peak to final.

    Args:
        peak: The highest rate. It must be at least 0.
        steps: The updates until the rate reaches its final value, with the warm-up. By
            default, those of each call of fit. It must be at least 1.
        warmup: The updates over which the rate first rises from 0. It must be at least
            0.
        final: The rate at the end, where it stays. It must be at least 0.
    """

    peak: float
    steps: int | None = field(default=None, kw_only=False)
    warmup: int = field(default=0, kw_only=False)
    final: float = field(default=0.0, kw_only=False)

@dataclass(frozen=True)
class Linear(Schedule):
    """A warm-up, and then a line from peak to final.

    Args:
        peak: The highest rate. It must be at least 0.
        steps: The updates until the rate reaches its final value, with the warm-up. By
            default, those of each call of fit. It must be at least 1.
        warmup: The updates over which the rate first rises from 0. It must be at least
            0.
        final: The rate at the end, where it stays. It must be at least 0.
    """

    peak: float
    steps: int | None = field(default=None, kw_only=False)
    warmup: int = field(default=0, kw_only=False)
    final: float = field(default=0.0, kw_only=False)

@dataclass(frozen=True)
class Step(Schedule):
    """A warm-up, and then a fall by factor after every so many updates.

    Args:
        peak: The highest rate. It must be at least 0.
        every: The updates from one fall to the next. It must be at least 1.
        factor: What each fall multiplies the rate by. As a flag, it is 0.1 by default.
            It must be at least 0.
        warmup: The updates over which the rate first rises from 0. It must be at least
            0.
    """

    peak: float
    every: int
    factor: float
    warmup: int = field(default=0, kw_only=False)

@dataclass(frozen=True)
class AutomaticLoss(Loss):
    """Is chosen from the model's last activation and the labels. A language model whose
    labels are absent, or are its input ids, predicts the next token.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)

@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Takes class indices or class probabilities. It trains on what feeds a final Softmax
    or LogSoftmax.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
        ignore_index: A label to skip.
        label_smoothing: How much of each label is spread over all classes. It must be
            from 0 to 1.
        weight: A weight for each class.
        axis: The axis of the classes. By default, the one that fits the labels. It must
            be from -32 to 32.
        shift: Each position predicts the label this many places later. It must be at
            least 0.
        finds_shift: Predict the next token wherever the automatic loss would.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)
    ignore_index: int = field(default=-100, kw_only=True)
    label_smoothing: float = field(default=0.0, kw_only=True)
    weight: ArrayLike | None = field(default=None, kw_only=True)
    axis: int | None = field(default=None, kw_only=True)
    shift: int = field(default=0, kw_only=True)
    finds_shift: bool = field(default=False, kw_only=True)

@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    """Takes logits, or trains on what feeds a final Sigmoid.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
        weight: A weight for each class.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)
    weight: ArrayLike | None = field(default=None, kw_only=True)

@dataclass(frozen=True)
class Segmentation(Loss):
    """Cross-entropy at each pixel, once the logits are resized to the labels. One logit
    stands for two classes.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
        ignore_index: A label to skip.
        label_smoothing: How much of each label is spread over all classes. It must be
            from 0 to 1.
        weight: A weight for each class.
        dice: The weight of the Dice loss that is added, in which each class counts
            alike. It must be at least 0.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)
    ignore_index: int = field(default=-100, kw_only=True)
    label_smoothing: float = field(default=0.0, kw_only=True)
    weight: ArrayLike | None = field(default=None, kw_only=True)
    dice: float = field(default=1.0, kw_only=True)

@dataclass(frozen=True)
class Detection(Loss):
    """Assigns the labels' boxes to a detector's anchors or queries, and adds up their
    class and box losses.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)

@dataclass(frozen=True)
class MSE(Loss):
    """The mean squared error.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)

@dataclass(frozen=True)
class L1(Loss):
    """The mean absolute error.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)

@dataclass(frozen=True)
class Huber(Loss):
    """The error's square up to delta, and linear beyond.

    Args:
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
        delta: Where it turns linear. It must be positive.
    """

    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)
    delta: float = field(default=1.0, kw_only=True)

@dataclass(frozen=True)
class Contrastive(Loss):
    """For embeddings: the supervised contrastive loss on cosines, which draws samples with
    equal labels together and pushes the rest of the batch away.

    Args:
        temperature: The cosines are divided by it. It must be positive.
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
        pooling: For an output with positions: their mean under any input
            attention_mask, the first, or the last. One of "mean", "cls", "last".
    """

    temperature: float = field(default=0.05, kw_only=False)
    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)
    pooling: str = field(default="mean", kw_only=True)

@dataclass(frozen=True)
class Ranking(Loss):
    """For embeddings of texts in pairs or triplets: in-batch negatives, or CoSENT if the
    pairs have scores.

    Args:
        temperature: The cosines are divided by it. It must be positive.
        output: The tensor that the loss reads. By default, the first float output.
        labels: The labels' key in a batch or a file of arrays.
        pooling: For an output with positions: their mean under any input
            attention_mask, the first, or the last. One of "mean", "cls", "last".
    """

    temperature: float = field(default=0.05, kw_only=False)
    output: str | None = field(default=None, kw_only=True)
    labels: str = field(default="labels", kw_only=True)
    pooling: str = field(default="mean", kw_only=True)

@dataclass(frozen=True)
class Output(Loss):
    """A tensor that the graph computes, or the mean of its elements.

    Args:
        name: The tensor's name.
    """

    name: str

class Graph:
    """A loss that another ONNX model computes: the mean of its first output."""
    def __init__(self, model: str | os.PathLike[str] | bytes | SupportsSerialize) -> None:
        """Loads the model.

        Args:
            model: Its inputs are the trained model's tensors of the same names, and else
                the batch's arrays.
        """

@dataclass(frozen=True)
class Dataset:
    """A file or a folder of images, and how to read it.

    Args:
        path: A file of arrays, a table, a file of texts, or images with their classes,
            masks or boxes.
        label: CSV and text: the columns or keys that hold the labels. By default, those
            that the model was trained on, or the one called label, labels or target.
        ignore: CSV: columns to leave out. Masks: values or colours, such as #e0e0c0,
            that count for nothing.
        separator: CSV: such as ';' or tab. By default, the file shows it.
        decimal: CSV: the decimal mark. By default, the file shows it.
        window: A series in time: the steps of a sample, if the model leaves that open.
            By default, 32. It must be at least 1.
        image_size: Images: height and width, or one number, if the model leaves them
            open. By default, as its config asks, or else 224, or for masks and boxes as
            suits the images.
        mean: Images: pixels from 0 to 1 become (pixel - mean) / std. One number, or one
            for each channel. By default, what the model expects.
        std: Images: the deviation that goes with mean.
        text: Text: the keys or columns that hold the texts, such as a prompt and then
            its completion. By default, the usual ones.
        max_length: Text: cut each sample to this many tokens. By default, as suits the
            model, up to 2048. It must be at least 2.
        flip: Images: mirror half of them while training.
        crop: Images: take a random part of each while training.
    """

    path: str | os.PathLike[str]
    label: str | Sequence[str] | None = field(default=None, kw_only=True)
    ignore: str | Sequence[str] | None = field(default=None, kw_only=True)
    separator: str | None = field(default=None, kw_only=True)
    decimal: str | None = field(default=None, kw_only=True)
    window: int | None = field(default=None, kw_only=True)
    image_size: int | Sequence[int] | None = field(default=None, kw_only=True)
    mean: ArrayLike | None = field(default=None, kw_only=True)
    std: ArrayLike | None = field(default=None, kw_only=True)
    text: str | Sequence[str] | None = field(default=None, kw_only=True)
    max_length: int | None = field(default=None, kw_only=True)
    flip: bool = field(default=False, kw_only=True)
    crop: bool = field(default=False, kw_only=True)

@dataclass(frozen=True)
class LoRA:
    """Trains two thin matrices beside each chosen weight, in place of the weight.

    Args:
        rank: The inner size of each adapter's two matrices. It must be from 1 to 65536.
        alpha: An adapter's result is scaled by alpha / rank. It must be positive.
        targets: Glob patterns over layers and their weights, or parts of their names,
            such as q_proj. By default, each layer but for shared weights, grouped
            convolutions and a replaced head.
    """

    rank: int = field(default=8, kw_only=False)
    alpha: float = field(default=16.0, kw_only=True)
    targets: str | Sequence[str] | None = field(default=None, kw_only=True)

@dataclass(frozen=True)
class AutoLossScale:
    """A loss scale that turns round before float16 gradients overflow.

    Args:
        initial: Where an automatic scale starts. It must be from 2^-24 to 2^40.
        edge: The fraction of float16's largest value from which a gradient counts as
            large. It must be from 0 to 1.
        threshold: The fraction of large gradients above which the scale halves. It must
            be from 0 to 1.
        period: The steps from one count of large gradients to the next. It must be at
            least 1.
        track: The gradients that are counted. It may also be a list of tensors. One of
            "all", "conv_matmul".
    """

    initial: float = field(default=1.0, kw_only=False)
    edge: float = field(default=0.125, kw_only=True)
    threshold: float = field(default=1e-07, kw_only=True)
    period: int = field(default=1, kw_only=True)
    track: str | Sequence[str] = field(default="all", kw_only=True)

class Trainer:
    """Trains a model. A step that raises has changed nothing."""
    def __init__(
        self,
        model: Model,
        *,
        loss: str | Loss | Graph | Sequence[tuple[float, str | Loss | Graph]] | None = "auto",
        optimizer: str | Optimizer | None = None,
        loss_scale: float | str | AutoLossScale | None = None,
        lora: LoRA | None = None,
        trainable: str | Sequence[str] | None = None,
        frozen: str | Sequence[str] | None = None,
        seed: int = 0,
        precision: str = "fp32",
        weights: str = "fp32",
        optimizer_state: str = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        memory_limit: float | str | None = None,
        max_memory: float | str | None = None,
        distributed: bool = False,
        shard_optimizer: bool = False,
        shard_weights: bool = False,
    ) -> None:
        """Chooses what to train, and how. Programs are compiled at the first step.

        Args:
            model: From `load`. Training changes its weights.
            loss: A name, a loss, or pairs of a weight and a loss. With None, steps take
                output gradients.
            optimizer: By default, AdamW at rates that suit the weights and the run.
            loss_scale: A fixed scale, or "auto". By default, it is automatic for fp16, and
                else there is none.
            lora: Adds adapters, and trains those in place of the weights.
            trainable: Train only what these glob patterns match, among parameters and the
                nodes that read them. An exact name can also make a constant trainable.
            frozen: Do not train what these glob patterns match.
            seed: Fixes shuffling and dropout.
            precision: Of activations and their gradients. One of "fp32", "bf16", "fp16",
                "fp8".
            weights: How trained weights are held. bf16 is rounded stochastically. One of
                "fp32", "bf16".
            optimizer_state: Likewise for what the optimizer keeps. One of "fp32", "bf16".
            accumulate: The micro-batches for each update. Each batch is one of them. It
                must be at least 1.
            clip_norm: The largest norm of all gradients together. It must be positive.
            memory_limit: Recompute activations until a step fits, beside weights and
                optimizer state. In bytes, or such as 200MiB.
            max_memory: The most memory for the whole process. By default, what the model
                was loaded with.
            distributed: Each process of the MPI job is one replica. The command assumes it
                under mpirun.
            shard_optimizer: Split the optimizer's state, and its work, among the replicas.
            shard_weights: Split the weights and their gradients too.
        """

    def step(
        self,
        batch: Mapping[str, ArrayLike | SupportsDLPack],
        *,
        output_gradients: Mapping[str, ArrayLike | SupportsDLPack] | None = None,
    ) -> float:
        """One update of the model. Returns the loss before it.

        Args:
            batch: An array for each input of the model, and the labels.
            output_gradients: Gradients that arrive at the named tensors, from a loss that
                is computed elsewhere.
        """

    def gradients(
        self,
        batch: Mapping[str, ArrayLike | SupportsDLPack],
        *,
        output_gradients: Mapping[str, ArrayLike | SupportsDLPack] | None = None,
    ) -> dict[str, NDArray[Any]]:
        """The gradients that `step` would use. Nothing changes.

        Args:
            batch: An array for each input of the model, and the labels.
            output_gradients: Gradients that arrive at the named tensors, from a loss that
                is computed elsewhere.
        """

    def fit(
        self,
        data: Mapping[str, ArrayLike | SupportsDLPack]
        | str
        | os.PathLike[str]
        | Dataset
        | tuple[Any, ...]
        | ArrayLike
        | Iterable[Any],
        *,
        validation: Mapping[str, ArrayLike | SupportsDLPack]
        | str
        | os.PathLike[str]
        | Dataset
        | tuple[Any, ...]
        | ArrayLike
        | Iterable[Any]
        | float
        | None = None,
        on_epoch: Callable[[dict[str, float]], object] | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        standardize: bool = True,
        report: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """Trains for some epochs. Returns one dict of metrics for each.

        Args:
            data: Whole arrays by name, (X, y), a DataFrame, a path, a Dataset, or an
                iterable of batches, which alone is not shuffled. A batch is arrays by name,
                or a tuple of the inputs and the labels.
            validation: Data to evaluate on after each epoch, or a fraction to hold out,
                which "last:0.1" takes from the end.
            on_epoch: Gets each epoch's metrics.
            batch_size: The samples in a batch. By default, up to 64, as suits the data. It
                must be at least 1.
            epochs: The passes over the data. By default 1, or at the chosen rates up to 30
                for a table. It must be at least 0.
            patience: Stop after this many epochs without a lower loss, and end with the
                best. It must be at least 1.
            keep_best: End with the epoch that had the lowest loss, on the validation data
                if there is any.
            checkpoint: A .safetensors file, saved after each epoch and when the run ends
                early. One from another run is kept under another name.
            checkpoint_every: Also save after this many updates. It must be at least 1.
            resume: Go on from the checkpoint, if there is one.
            standardize: Let the model standardise a table's columns and a regression's
                target, where that helps.
            report: Keep an HTML page about the run up to date.
            progress: Show progress on standard error.
        """

    def evaluate(
        self,
        data: Mapping[str, ArrayLike | SupportsDLPack]
        | str
        | os.PathLike[str]
        | Dataset
        | tuple[Any, ...]
        | ArrayLike
        | Iterable[Any],
        *,
        batch_size: int | None = None,
    ) -> dict[str, float]:
        """The loss and the task's metrics, with the model in inference form.

        Args:
            data: Whole arrays by name, (X, y), a DataFrame, a path, a Dataset, or an
                iterable of batches, which alone is not shuffled. A batch is arrays by name,
                or a tuple of the inputs and the labels.
            batch_size: By default, it suits the data.
        """

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes standard ONNX, ready for inference.

        Args:
            path: The .onnx file.
        """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint.

        Args:
            path: The .safetensors file.
        """

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Loads all of a checkpoint, or nothing.

        Args:
            path: The .safetensors file.
        """

    def reset(self) -> None:
        """Forgets the optimizer's state."""

    @property
    def model(self) -> Model:
        """The model that is trained."""

    @property
    def rank(self) -> int:
        """Which of the replicas this is, from 0."""

    @property
    def replicas(self) -> int:
        """How many processes train together."""

    @property
    def trainable(self) -> list[str]:
        """The names of the weights that are trained."""

    @property
    def steps(self) -> int:
        """The number of updates so far."""

    @property
    def skipped_steps(self) -> int:
        """The steps that changed no weight, since a gradient was not finite."""

    @property
    def nonfinite_steps(self) -> int:
        """The updates in which some elements kept their values, as the new ones were not
        finite.
        """

    @property
    def loss_scale(self) -> float:
        """That of the next step. It is 1 if nothing is scaled."""

    @property
    def activation_bytes(self) -> int:
        """What the last forward pass kept for its backward pass."""

    @property
    def optimizer_bytes(self) -> int:
        """Of the state that the optimizer keeps in this process."""

    @property
    def arena_bytes(self) -> int:
        """What the last step needed beside weights and optimizer state, which `memory_limit`
        bounds.
        """

    @property
    def lr(self) -> float:
        """The learning rate of the next update. Setting it ends any schedule, and recompiles
        nothing.
        """

    @lr.setter
    def lr(self, arg: float, /) -> None:
        """The learning rate of the next update. Setting it ends any schedule, and recompiles
        nothing.
        """
