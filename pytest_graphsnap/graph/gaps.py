"""The texts of gaps (places that capture could not see) that more than one layer has to know."""

RETURNED = "a tensor came back from outside torch"
RAW_KERNEL = "a kernel was given these tensors' addresses, and may read or write each"
FILLED_UNSEEN = "an empty tensor was filled out of sight, as by an extension"
BUILT_UNHEARD = (
    "an autocast or a GradScaler for CUDA was built before pytest_graphsnap was imported, so its "
    "arguments are unknown; import pytest_graphsnap first"
)
COUNTER = "the call advances a counter that the code reads; what other counts do is not recorded"
#: Not a gap: the name prefix of a "keep" node that holds the keys of a returned OrderedDict.
KEY_ORDER = "order of "
#: Its operands are the query, the key, the value, and the two functions' results on zeros.
FLEX = "flex_attention cannot be replayed; its operands, scale, score_mod and mask_mod are compared"
