"""The cache of compiled loops."""

import runpy

import numpy as np
import pytest

from torchmil.kernels.cpu.compiling import in_parallel

LOOP = """
from torchmil.kernels.cpu.compiling import exact

@exact
def count(start, stop, out):
    for i in range(start, stop):
        out[i] = i
"""


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_an_emptied_file_is_compiled_again(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr("torchmil.kernels.cpu.compiling.compile_ahead", lambda loop: None)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cached_loop.py").write_text(LOOP)

    def hits():
        loop = runpy.run_module("cached_loop")["count"]
        out = np.zeros(3)
        in_parallel(loop, 3, 3, out)
        assert out.tolist() == [0, 1, 2]
        return len(loop.stats.cache_hits)

    hits()
    (file,) = (tmp_path / "cache").rglob(pattern)
    file.write_bytes(b"")
    assert [hits(), hits()] == [0, 1]
