#!/usr/bin/env bash
# Sets up all that the tests need under .venvs/, and runs them. It needs Rust and Python 3.10 or later. Where
# mpirun, promtool or Chromium is missing, programs.sh installs it.
#
#   scripts/test.sh --quick    the lints, the Rust tests, and the Python tests that need no torch
#   scripts/test.sh            also those that do, on the oldest and the newest torch
#   scripts/test.sh --all      also the long tests, and the release wheel
#
# With other arguments, it runs only pytest, on the oldest torch or after --quick on none:
#
#   scripts/test.sh tests/replay -k key
set -euo pipefail
cd "$(dirname "$0")/.."

OLDEST_TORCH=2.11.0
ON_NEWEST_TORCH=(tests/recorder tests/data/test_fingerprints.py tests/oracle tests/importing/test_real_jobs.py)
ON_THE_WHEEL=(tests/recorder tests/test_install.py)
# Many tests mostly wait, as for a hang. A file stays in one process, with its fixtures.
SPREAD=(--quiet --numprocesses $(($(nproc) + 2)) --maxprocesses 12 --dist loadfile --no-loadscope-reorder)

export UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT=300
# Without cached bytecode, each of the tests' hundreds of processes would compile its imports anew.
export UV_COMPILE_BYTECODE=1
unset PYTHONDONTWRITEBYTECODE
tools=.venvs/tools/bin
uv=$tools/uv

scope=plain
case ${1:-} in --quick | --all) scope=${1#--} && shift ;; esac

stage() {
    printf '== %d:%02d %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
}

lint() {
    stage lints
    $tools/ruff check --quiet
    $tools/ruff format --quiet --check
    cargo fmt --all --check
    cargo fmt --manifest-path fuzz/Cargo.toml --check
    $tools/mypy --no-error-summary
    cargo clippy --quiet --workspace --all-targets --locked -- -D warnings
    cargo clippy --quiet --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features --locked -- -D warnings
}

# prepare VENV [REQUIREMENT...]
prepare() {
    [ -d ".venvs/$1" ] || $uv venv --quiet --python $tools/python ".venvs/$1"
    $uv pip install --quiet --python ".venvs/$1" --group test "${@:2}"
}

# The servers' own code, which tests/servers puts on the path. It imports a small part, so none is compiled ahead.
prepare_servers() {
    local install=(pip install --quiet --python .venvs/oldest --target .venvs/servers/site-packages)
    UV_COMPILE_BYTECODE=0 $uv "${install[@]}" --group servers-imports
    UV_COMPILE_BYTECODE=0 $uv "${install[@]}" --group servers --no-deps
}

# put FILE PLACE. The recorder tests torch anew when its module's date changes, and a running job may have it mapped.
put() {
    cmp --silent "$1" "$2" || { cp "$1" "$2.new" && mv "$2.new" "$2"; }
}

# build [OPTION...]
build() {
    stage build
    cargo build --quiet --workspace --locked --lib --bins "$@"
    put "$built/lib_native.so" python/commtrace/_native.abi3.so
    put "$built/lib_engine.so" python/commtrace/_engine.abi3.so
    put "$built/libnccl_profiler_commtrace.so" python/commtrace/libnccl_profiler_commtrace.so
}

# use_build VENV [PACKAGE...]. Gives it what the wheel would, from the build and python/, and the other packages.
use_build() {
    local venv=.venvs/$1 packages
    packages=$(echo "$venv"/lib/python*/site-packages)
    $uv pip uninstall --quiet --python "$venv" commtrace
    ln --symbolic --force --relative --target-directory "$packages" python/commtrace "${@:2}"
    put python/commtrace-activate.pth "$packages/commtrace-activate.pth"
    put "$built/commtrace" "$venv/bin/commtrace"
    put "$built/replay" "$venv/bin/replay"
}

# test_in VENV [ARGUMENT...]
test_in() {
    stage "Python tests in .venvs/$1," "$($uv pip freeze --quiet --python ".venvs/$1" | grep '^torch==' || echo no torch)"
    ".venvs/$1/bin/pytest" "${SPREAD[@]}" "${@:2}" || status=1
}

built=${CARGO_TARGET_DIR:-target}/debug status=0
[ -x $uv ] || { python3 -m venv .venvs/tools && $tools/pip install --quiet uv; }
$uv pip install --quiet --python .venvs/tools --group lint
source scripts/programs.sh

if [ $# -gt 0 ]; then
    build
    if [ $scope = quick ]; then
        prepare quick
        use_build quick tests/without_torch/torch
        exec .venvs/quick/bin/pytest "$@"
    fi
    prepare oldest "torch==$OLDEST_TORCH" --group frameworks
    prepare_servers
    use_build oldest
    exec .venvs/oldest/bin/pytest "$@"
fi

lint
# On a fresh machine the downloads take minutes, which the compiler can use.
if [ $scope = quick ]; then
    prepare quick
else
    prepare oldest "torch==$OLDEST_TORCH"
    prepare newest torch --upgrade-package torch
    prepare_servers
fi &
preparing=$!
trap 'wait' EXIT
build --tests --examples
stage Rust tests
cargo test --quiet --workspace --locked --no-fail-fast || status=1
wait $preparing

if [ $scope = quick ]; then
    use_build quick tests/without_torch/torch
    test_in quick -rfE -m 'not long and not gpu'
else
    use_build oldest
    use_build newest
    test_in oldest -m 'not long'
    test_in newest -m 'not long' "${ON_NEWEST_TORCH[@]}"
fi

if [ $scope = all ]; then
    test_in newest tests/replay/test_workloads.py
    stage the release wheel
    rm -f dist/*.whl
    PATH=$PWD/$tools:$PATH pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .
    prepare wheel "torch==$OLDEST_TORCH" --group frameworks --reinstall-package commtrace dist/*.whl
    test_in wheel -m 'not long' "${ON_THE_WHEEL[@]}"
    test_in wheel -m long
fi
stage "$([ $status = 0 ] && echo passed || echo FAILED)"
exit $status
