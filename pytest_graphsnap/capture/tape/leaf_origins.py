"""Where a tensor that no recorded operation made has come from, as far as the stack tells."""

from __future__ import annotations

import ast
import linecache
from dataclasses import dataclass
from itertools import islice
from types import CodeType

from ...graph.values import Value
from ..pytorch.frames import loading_data, model_frames, within_module_call


@dataclass(slots=True)
class LeafOrigin:
    #: It was first seen inside a DataLoader, or inside a module's call.
    in_loader: bool
    in_module: bool
    #: The code that made it, and the offset of that call's instruction.
    call: tuple[CodeType, int] | None
    #: The steps to the list or the array among the arguments that it was made of.
    argument: tuple[Value, ...] | None = None
    #: The index of the same tensor's node in the joint graph, where that is known.
    in_joint: int | None = None
    #: Whether the run put another tensor in its place, as a moving average does.
    replaced: bool = False

    @staticmethod
    def here() -> LeafOrigin:
        caller = model_frames()[-1:]
        call = (caller[0].f_code, caller[0].f_lasti) if caller else None
        return LeafOrigin(loading_data(), within_module_call(), call)

    def is_typed_out(self) -> bool:
        """Return whether its values are literals in the source, as in `torch.tensor([1, 2])`."""
        if self.call is None:
            return False
        code, offset = self.call
        first, last, start, end = next(islice(code.co_positions(), offset // 2, None))
        lines = [line.encode() for line in linecache.getlines(code.co_filename)]
        if not (first and last) or last > len(lines):
            return False
        lines[last - 1] = lines[last - 1][:end]
        lines[first - 1] = lines[first - 1][start:]
        source = b"".join(lines[first - 1 : last]).decode(errors="replace")
        try:
            call = ast.parse(f"({source})", mode="eval").body
        except SyntaxError:
            return False
        if not (isinstance(call, ast.Call) and call.args):
            return False
        return not any(isinstance(part, ast.Name) for part in ast.walk(call.args[0]))
