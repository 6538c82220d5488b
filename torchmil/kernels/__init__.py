"""The small operations in which the main job spends its time, each in three versions.

A module here holds the reference: plain tensor code, marked with `dispatch.kernel`. The module of the same
name in ``cpu`` holds its Numba version, and the one in ``gpu`` its Triton version.
"""
