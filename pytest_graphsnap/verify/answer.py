"""What a comparison finds: same, different with a witness, or unknown with a reason."""

from ..runtime.answer import Answer, Aspect, Case, Different, Reason, Same, Unknown

__all__ = ["Answer", "Aspect", "Case", "Different", "Reason", "Same", "Unknown"]
