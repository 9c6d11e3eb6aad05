"""Says which module, tensor and node of the old graph is which in the new one."""
