"""Reads operations.txt, the table of operations. An unlisted operation gets the worst case."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, Flag, IntEnum, auto
from functools import cache, lru_cache
from pathlib import Path
from typing import Any


class Aliases(Enum):
    """What a result may share storage with, besides what the call writes to."""

    NONE = auto()
    FIRST = auto()
    #: The operand, if there is only one.
    ALONE = auto()
    ANY = auto()


class Saves(Flag):
    """What autograd may keep for the backward pass. To write to that makes `backward` raise."""

    NOTHING = 0
    FIRST = 1
    #: The operands after the first, such as indices and masks.
    OTHERS = 2
    RESULT = 4
    OPERANDS = FIRST | OTHERS
    ALL = OPERANDS | RESULT


class Draws(IntEnum):
    """When a call advances a random generator."""

    #: Only if it is given a rate of dropout, as attention and RNNs can be.
    IF_ASKED = 0
    IF_TRAINING = auto()
    UNLESS_EVAL = auto()
    ALWAYS = auto()


class Updates(Enum):
    """What a call writes to although neither its name nor its schema says so."""

    NOTHING = auto()
    #: Its running mean and variance.
    STATISTICS = auto()
    STATISTICS_IF_TRAINING = auto()
    #: The rows of its table that are longer than `max_norm`.
    LONG_ROWS = auto()


class Strides(IntEnum):
    """What depends on how the operands lie in memory."""

    NOTHING = 0
    #: Which kernel runs, and so the rounding, or whether torch accepts the call.
    KERNEL = auto()
    VALUES = auto()


class Dim(Enum):
    """Whose axes the argument `dim` counts."""

    OF_OPERAND = auto()
    OF_RESULT = auto()


class PositionalSizes(Enum):
    """Which of the integers that a call takes by position are sizes."""

    IN_A_SEQUENCE = auto()
    ALL = auto()


class Fills(Enum):
    """The one number that every element of the result holds."""

    ZEROS = auto()
    ONES = auto()
    GIVEN = auto()


class Along(Enum):
    """What an operation does along the axes that it is given."""

    #: Reduces them, by a rule that does not depend on their length.
    SUMS = auto()
    #: Reduces them, by a rule that does.
    AVERAGES = auto()
    #: Keeps them, and may change their length.
    KEEPS = auto()


class Flops(Enum):
    """Which formula of flops.py counts an operation's work."""

    PRODUCT = auto()
    #: The product of its second and third operand is added to its first.
    ADDED_PRODUCT = auto()
    GROUPED_PRODUCT = auto()
    RECURRENT = auto()


@dataclass(frozen=True, slots=True)
class Facts:
    """What the table says of one operation."""

    aliases: Aliases
    saves: Saves
    #: What it saves if its first argument is its only tensor, and it is given no mode.
    saves_if_plain: Saves | None = None
    draws: Draws = Draws.IF_ASKED
    updates: Updates = Updates.NOTHING
    strides: Strides = Strides.NOTHING
    #: Computes on the CPU from its arguments alone: no files, processes, callables or global state.
    evaluable: bool = False
    #: Its kernel reads out of bounds if the operands do not fit each other, so an evaluator runs
    #: a stand-in, or else torch's decomposition, in its place.
    unchecked: bool = False
    #: TorchScript overloads it for Python's integers and lists, and does not check those.
    scripted: bool = False
    commutes: bool = False
    #: Returns its operand itself when it draws no random numbers.
    dropout: bool = False
    #: Its result is contiguous, whatever its operands are, unless a `memory_format` is given.
    contiguous: bool = False
    #: Several elements of its result may share one memory location.
    overlaps: bool = False
    #: Only joins and splits axes.
    regroups: bool = False
    #: Regroups any axes, so the operand's strides decide whether it can give a view.
    reshapes: bool = False
    #: Beside a float tensor, an integer argument means the same as that float.
    promotes_scalars: bool = False
    #: Only changes the order of axes.
    reorders: bool = False
    #: It has an in-place twin: `Tensor.name_` writes what `torch.name` returns.
    twin: bool = False
    #: Under autocast or for integers, the function may return another dtype than its twin.
    widens: bool = False
    #: In place, it does not read what it overwrites.
    overwrites: bool = False
    #: In place, it changes a tensor's shape or flags, and none of its elements.
    keeps_data: bool = False
    #: Needs no more of its operand than the shape and dtype.
    shape_only: bool = False
    #: Its result holds whatever was in memory.
    uninitialised: bool = False
    #: The size of its result may depend on its operands' values.
    value_sized: bool = False
    #: Takes a 0-d tensor where it takes a size.
    takes_sizes: bool = False
    #: Makes a tensor from sizes, with no operand.
    factory: bool = False
    positional_sizes: PositionalSizes | None = None
    #: Reads the values of an integer operand to find the sizes of its result.
    takes_lengths: bool = False
    #: Its result grows with the largest of its integer operands.
    takes_counts: bool = False
    #: Returns Python's numbers or flags, and no tensor.
    gives_numbers: bool = False
    #: Returns a sequence of pieces of its operand.
    splits: bool = False
    dim: Dim | None = None
    #: Reduces one axis or several, given in any order, or all of them if none is given.
    reduces: bool = False
    fills: Fills | None = None
    #: Returns its operand's values in new memory.
    copies: bool = False
    #: Its result is contiguous if its operands are.
    keeps_layout: bool = False
    #: Converts to or from a DTensor, or belongs to a collective.
    sharding: bool = False
    #: Changes what autograd tracks, and no value.
    autograd_only: bool = False
    #: In a snapshot file, its result may be named after its only operand.
    keeps_name: bool = False
    #: Takes and gives a batch of images or signals, with the channels on axis 1.
    channels_first: bool = False
    #: Combines operands element by element, and broadcasts the smaller ones.
    broadcasts: bool = False
    #: Compares a prediction with a target, which are its first two operands.
    loss: bool = False
    #: Given a `dtype`, it only converts its operand to that.
    casts: bool = False
    #: Given a `dtype`, it converts its operand to that and then computes as usual.
    casts_first: bool = False
    #: Its second argument is an index, as in `x[:, 1:]`.
    subscripts: bool = False
    #: Autograd may make the loss's own gradient with it.
    starts_backward: bool = False
    flops: Flops | None = None

    # Evaluation chooses the inputs of its trials by the rest.

    #: Its result has the broadcast shape of its operands, and it does the same at any size.
    elementwise: bool = False
    #: Each element of its result is one of its operands', or a literal. So are those of a view.
    moves: bool = False
    #: What it does along the axes that `dim` names; it treats all positions of the others alike.
    along: Along | None = None
    #: If one operand changes, so does its result.
    injective: bool = False
    #: Multiplies by a factor, which may as well be applied after a linear layer as before it.
    scales: bool = False
    #: Takes each element from one operand or another, as a mask or an index says.
    selects: bool = False
    #: Gives the same dtype under any device's autocast as without, as a view does.
    ignores_autocast: bool = False
    compares: bool = False
    #: It is a step function, as `floor` is.
    steps: bool = False
    #: It steps or bends at some value of its operands.
    piecewise: bool = False
    #: Chooses elements by rank, as `topk` does, and torch does not say how ties are broken.
    picks: bool = False
    #: Keeps its operand within a range, and changes no element that is inside.
    bounds: bool = False
    #: Treats NaN or infinity in a way of its own.
    tests_non_finite: bool = False
    #: Gives NaN or infinity for some finite operands.
    poles: bool = False
    #: An infinite operand gives an infinite result, as it does in what `moves`.
    keeps_infinity: bool = False
    #: Is 0 or 1 at position 0, which can hide a mistake in what its result is used for.
    periodic: bool = False
    #: Its result lies between 0 and 1.
    probability: bool = False
    #: Computes in float32 inside, whatever it is given.
    upcasts: bool = False


#: torch's own functions give the same values for any strides, but for the few that are listed.
UNKNOWN = Facts(Aliases.ANY, Saves.ALL, strides=Strides.KERNEL)
#: An operator from outside ATen. Capture asks its schema what it aliases, and tags the node.
FOREIGN = Facts(Aliases.NONE, Saves.ALL, strides=Strides.VALUES)

_ATEN = "torch.ops.aten"
#: The namespaces that share the table's bare names. torch.sparse.softmax is another operation.
_SPACES = frozenset({
    "torch", "F", "Tensor", "torch.linalg", "torch.special", "torch.fft", "torch.nn.init",
    "torch._C._nn", _ATEN,
})  # fmt: skip
_CHOICES: dict[str, type[Enum]] = {
    "aliases": Aliases, "saves": Saves, "saves_if_plain": Saves, "draws": Draws,
    "updates": Updates, "strides": Strides, "dim": Dim, "positional_sizes": PositionalSizes,
    "fills": Fills, "along": Along, "flops": Flops,
}  # fmt: skip


def rows() -> list[tuple[dict[str, Any], list[str]]]:
    """Return the file's rows: some facts, and the names that they hold for."""
    found: list[tuple[dict[str, Any], list[str]]] = []
    for line in Path(__file__).with_name("operations.txt").read_text("utf-8").splitlines():
        words = line.partition("#")[0].split()
        if line.startswith(" "):
            found[-1][1].extend(words)
        elif words:
            pairs = (word.partition("=")[::2] for word in words)
            found.append(({k: _CHOICES[k][v.upper()] if v else True for k, v in pairs}, []))
    return found


@cache
def _table() -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {}
    for stated, names in rows():
        for name in names:
            table.setdefault(name, {}).update(stated)
    return table


def row_name(op: str) -> str:
    """Return the name that the table would list an operation under."""
    if op.startswith("torch.ops.") and not op.startswith(_ATEN + "."):
        return "torch.ops.*." + op.split(".")[:4][-1]
    space, _, name = op.rpartition(".")
    if space.rpartition(".")[0] == _ATEN:
        space, _, name = space.rpartition(".")
    if space not in _SPACES:
        return op if space else "@" + op
    if space == _ATEN:
        name = name.removeprefix("linalg_").removeprefix("special_").removeprefix("fft_")
    return name if name.endswith("__") else name.removesuffix("_")


@lru_cache(maxsize=4096)
def facts(op: str) -> Facts:
    if stated := _table().get(row_name(op)):
        return Facts(**stated)
    has_schema = not op.startswith((_ATEN + ".", "torch.ops.higher_order."))
    return FOREIGN if op.startswith("torch.ops.") and has_schema else UNKNOWN


@lru_cache(maxsize=4096)
def facts_by_name(name: str) -> Facts:
    """Return the facts of a bare name such as "sum", for code that treats all namespaces alike."""
    return facts("torch." + name)


def evaluable(op: str) -> bool:
    """Whether an operation may run on the CPU with arguments from an untrusted file.

    The caller bounds the sizes, seeds the draws, and heeds `Facts.unchecked`.
    """
    known = facts(op)
    if known.scripted and op.startswith(_ATEN + "."):
        return known.evaluable and op.rpartition(".")[2].startswith(("Tensor", "Scalar"))
    return known.evaluable and not (op.count(".") > 3 and op.rpartition(".")[2].startswith("_"))
