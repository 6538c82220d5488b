"""The package as it is installed and imported."""

import ast
import os
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import torchmil
from torchmil.learners import LEARNERS

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_public_name_resolves():
    for name in torchmil.__all__:
        found = getattr(torchmil, name)
        assert all(hasattr(found, inner) for inner in getattr(found, "__all__", ()))


def test_the_module_of_inputs_needs_no_import_of_its_own():
    assert "inputs" in torchmil.__all__


def test_help_and_import_do_not_load_torch():
    code = "import sys, torchmil.cli; torchmil.cli.main(['fit', '--help']); print(sorted(sys.modules))"
    out = python("-c", code)
    assert "--labels" in out and "'torch'" not in out and "'numpy'" not in out


def test_importing_a_gaussian_process_gives_no_warning():
    assert (
        python("-W", "error::FutureWarning", "-c", "from torchmil import GPMIL; print('quiet')") == "quiet\n"
    )


def test_the_training_script_uses_only_public_names():
    nodes = ast.walk(ast.parse((ROOT / "scripts" / "train.py").read_bytes()))
    imports = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("torchmil")
    ]
    assert imports
    for node in imports:
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


def test_every_learner_file_is_a_public_class():
    assert [
        name for name in LEARNERS if getattr(torchmil, LEARNERS[name].__name__, None) is not LEARNERS[name]
    ] == []


def test_a_built_wheel_runs_the_demo_outside_the_checkout(tmp_path, device):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = (
        f"import torchmil.cli; print(torchmil.__file__); torchmil.cli.main(['demo', '--device', '{device}'])"
    )
    # Numba would compile every kernel again for the new folder, which takes longer than the demo.
    variables = {"PYTHONPATH": str(tmp_path / "site"), "TORCHMIL_KERNELS": "reference"}
    out = python("-c", code, cwd=tmp_path, env=os.environ | variables)
    assert out.startswith(str(tmp_path / "site")) and "composed" in out
    assert float(out.split("\nMAP")[1].split()[0]) > 0.9
    assert len(list((tmp_path / "torchmil-demo" / "overlays").glob("*.png"))) == 24
    sources = [path for path in (ROOT / "torchmil").rglob("*") if "__pycache__" not in path.parts]
    assert [path for path in sources if not (tmp_path / "site" / path.relative_to(ROOT)).exists()] == []
