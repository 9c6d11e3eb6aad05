"""What the gate decided."""

from ..diff.result import Change as Change
from ..diff.result import Verdict as Verdict
