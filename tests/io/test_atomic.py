import os
import subprocess
import sys
import time

import pytest

from torchmil import InputError
from torchmil.cli import main
from torchmil.io import atomic_path, check_writable, files

# Loads the one module, since the package would import torch.
WRITER = f"""
import runpy, sys
with runpy.run_path({files.__file__!r})["atomic_path"](sys.argv[1]) as partial:
    partial.write_text("half")
    print(flush=True)
    input()
"""


@pytest.mark.skipif(os.name != "posix", reason="elsewhere they go by age")
@pytest.mark.parametrize("next_run", [check_writable, lambda path: files.write_bytes(path, b"")])
def test_a_killed_runs_file_is_removed_and_a_live_ones_is_not(tmp_path, next_run):
    command = [sys.executable, "-c", WRITER, tmp_path / "a.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        next_run(tmp_path / "b.csv")
        assert len(list(tmp_path.glob(".*.partial"))) == 1
        writer.kill()
    files._next_sweep.clear()
    next_run(tmp_path / "b.csv")
    assert not list(tmp_path.glob(".*.partial"))


def test_files_of_other_machines_go_by_age_and_a_users_stay(tmp_path):
    old = [".a.csv.0123abcd.partial", ".a.csv.00000000-7-0123abcd.partial", "mine.partial", ".my.partial"]
    for name in [*old, ".b.csv.00000000-999999999-0123abcd.partial"]:
        (tmp_path / name).touch()
    for name in old:
        os.utime(tmp_path / name, (0, time.time() - 2 * 86400))
    check_writable(tmp_path, folder=True)
    assert set(os.listdir(tmp_path)) == {*old[2:], ".b.csv.00000000-999999999-0123abcd.partial"}


def test_the_longest_names_can_be_written(tmp_path):
    files.write_bytes(tmp_path / ("\U0001f52c" * 63), b"x")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"x"]


@pytest.mark.parametrize("ending", ["/", "/."])
def test_a_name_that_ends_in_a_slash_is_no_file(tmp_path, ending):
    with pytest.raises(InputError, match="names a folder"), atomic_path(f"{tmp_path}/new{ending}"):
        pass
    with pytest.raises(InputError, match="names a folder"):
        check_writable(f"{tmp_path}/new{ending}")
    check_writable(f"{tmp_path}/new{ending}", folder=True)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "command",
    [
        "fit images --out",
        "compare images --out",
        "annotate model images --out",
        "annotate model images --instances",
    ],
)
def test_no_command_writes_a_file_for_a_folder(tmp_path, capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main([*command.split(), f"{tmp_path}/results/"])
    assert "names a folder" in capsys.readouterr().err and not os.listdir(tmp_path)
