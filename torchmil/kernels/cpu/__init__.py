"""The Numba versions. Each function here takes and returns what its reference does."""
