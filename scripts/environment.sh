# Sourced by demo and test. `prepare [EXTRAS]` makes .venv on first use, and installs again when
# pyproject.toml has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$root/.venv/bin

prepare() {
    local stamp=$root/.venv/installed-${1:-base}.toml
    cmp -s "$root/pyproject.toml" "$stamp" && return
    if [ ! -x "$bin/python" ]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "torchmil needs Python 3.11 or later: set PYTHON to one" >&2
            exit 2
        }
        "${PYTHON:-python3}" -m venv "$root/.venv"
    fi
    echo "Installing into $root/.venv; torch is large, so the first time takes some minutes." >&2
    "$bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root${1:+[$1]}"
    cp "$root/pyproject.toml" "$stamp"
}
