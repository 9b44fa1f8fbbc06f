#!/usr/bin/env bash
# Sets up all that the tests need under .venvs/, and runs them. It needs Rust and Python 3.10 or later. Where
# mpirun, promtool or Chromium is missing, programs.sh installs it.
# With arguments, it runs only pytest, on the oldest torch: scripts/test.sh tests/replay -k key
set -euo pipefail
cd "$(dirname "$0")/.."

OLDEST_TORCH=2.11.0
export UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT=300
# Where Python may not cache bytecode, each of the tests' hundreds of processes would compile torch anew.
export UV_COMPILE_BYTECODE=1
uv=.venvs/tools/bin/uv

[ -x $uv ] || { python3 -m venv .venvs/tools && .venvs/tools/bin/pip install --quiet uv; }
$uv pip install --quiet --python .venvs/tools --group lint

source scripts/programs.sh

rm -rf dist
PATH=$PWD/.venvs/tools/bin:$PATH pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

prepare() {
    local venv=.venvs/$1
    [ -d "$venv" ] || $uv venv --quiet --python .venvs/tools/bin/python "$venv"
    $uv pip install --quiet --python "$venv" --group test --upgrade-package torch "${@:2}" --reinstall-package commtrace dist/*.whl
    "$venv/bin/python" -c 'import importlib.metadata as m; print("testing on torch", m.version("torch"))'
}

prepare oldest "torch==$OLDEST_TORCH" --group frameworks
if [ $# -gt 0 ]; then
    exec .venvs/oldest/bin/pytest "$@"
fi
prepare newest torch
cargo test --quiet --workspace --locked

# The tests of hangs spend most of their time waiting, so the rest run beside them.
log=$(mktemp) status=0
trap 'rm -f "$log"' EXIT
.venvs/oldest/bin/pytest --quiet tests/hangs tests/test_install.py > "$log" 2>&1 &
hangs=$!
.venvs/oldest/bin/pytest --quiet --ignore tests/hangs --ignore tests/test_install.py || status=1
.venvs/newest/bin/pytest --quiet tests/recorder tests/replay/test_workloads.py tests/importing/test_real_jobs.py || status=1
wait $hangs || status=1
cat "$log"
exit $status
