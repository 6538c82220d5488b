"""The Triton versions. Each function here takes and returns what its reference does.

None adds floats atomically, so results do not depend on the order in which a GPU runs its programs.
None reads from the device, so all can be captured in a CUDA graph.
"""
