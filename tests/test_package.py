"""The package as it is installed and imported."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import torchmil

ROOT = Path(__file__).parents[1]
# Each may import only from its own line and those above it.
LAYERS = [
    {"errors", "runtime", "progress", "registry", "ranks", "bags", "demo"},
    {"kernels"},
    {"functional", "io"},
    {"nn"},
    {"segmentation", "features", "learners"},
    {"prefetch", "extraction", "inputs", "sharding", "exemplars", "annotation", "annotator", "loading"},
    {"evaluation", "report"},
    {"cli", "__main__", "__init__"},
]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_public_name_resolves():
    for name in torchmil.__all__:
        found = getattr(torchmil, name)
        assert all(hasattr(found, inner) for inner in getattr(found, "__all__", ()))


def test_help_and_import_do_not_load_torch():
    code = "import sys, torchmil.cli; torchmil.cli.main(['fit', '--help']); print(sorted(sys.modules))"
    out = python("-c", code)
    assert "--labels" in out and "'torch'" not in out and "'numpy'" not in out


def test_imports_run_one_way():
    level = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in (ROOT / "torchmil").rglob("*.py"):
        home = path.relative_to(ROOT / "torchmil").parts[0].removesuffix(".py")
        imports = [
            node.module for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)
        ]
        used = {module.split(".")[1] for module in imports if module.startswith("torchmil.")}
        assert all(level[name] <= level[home] for name in used), path
        assert not {"features", "learners"} <= {home, *used} or level[home] > level["features"], path


def test_a_built_wheel_runs_the_demo_outside_the_checkout(tmp_path, device):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = (
        f"import torchmil.cli; print(torchmil.__file__); torchmil.cli.main(['demo', '--device', '{device}'])"
    )
    out = python("-c", code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")})
    assert out.startswith(str(tmp_path / "site")) and "composed" in out
    assert float(out.split("\nMAP")[1].split()[0]) > 0.9
    assert len(list((tmp_path / "torchmil-demo" / "overlays").glob("*.png"))) == 24
    assert (tmp_path / "site" / "torchmil" / "py.typed").exists()
