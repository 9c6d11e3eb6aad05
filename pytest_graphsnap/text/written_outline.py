"""The outline of code that was just written, found statement by statement.

The recordings of `vary=` have most statements in common, so each is parsed only once. A stored
file may be laid out in any way, and is parsed as a whole instead.
"""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from ..graph.conditions import Sizes
from .edits import Outline
from .folding.lines import STRING
from .size_syntax import HOLDER, SizeEvaluator, take_size

#: Its margin, then the variable and annotation of an operation, then the rest. Only a signature
#: and a return may take several lines.
_STATEMENT = re.compile(
    rf"^( *)(?:(\w+)(: {STRING}) = )?(def \w+\(\n(?: .*\n)*\):|return .*(?:\n .*)*|[^@\n].*)",
    re.MULTILINE,
)


def written_outline(code: str, sizes: Sizes) -> Outline:
    """Return each function's lines as `ast.unparse` writes them, with these sizes filled in.

    `code` must come from `graph_code`, whose layout is known.
    """
    found: Outline = {}
    known = dict(sizes)
    statements = [
        parts
        for parts in _STATEMENT.findall(code)
        if not (parts[3].startswith(f"{HOLDER}.") and take_size(ast.parse(parts[3]).body[0], known))
    ]
    every = tuple(known.items())
    for margin, variable, annotation, rest in statements:
        # What names no size is the same at all of them.
        text = _unparsed(rest, every if HOLDER in rest or ': "' in rest else ())
        if variable:
            text = f"{variable}{_unparsed('_' + annotation, every)[1:]} = {text}"
        if not margin:
            lines = found[text[len("def ") : text.index("(")]] = []
        lines.append(margin[4:] + text)
    return found


@lru_cache(maxsize=8192)
def _unparsed(text: str, sizes: tuple[tuple[str, int], ...]) -> str:
    """Return a statement, or the header of one, as `ast.unparse` writes it at these sizes."""
    statement = ast.parse(f"{text} pass" if text.endswith(":") else text).body[0]
    return ast.unparse(SizeEvaluator(dict(sizes)).visit(statement)).removesuffix("\n    pass")
