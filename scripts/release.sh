#!/usr/bin/env bash
# Builds what a release ships into dist/release/, for this machine's processor: the manylinux wheel, an archive of the
# executables and the NCCL plugin for machines without Python, and their checksums. It needs Rust, Python 3.10 or later,
# GCC and binutils. Zig links against an old glibc, so no container is needed.
set -euo pipefail
cd "$(dirname "$0")/.."

GLIBC=2.28
venv=.venvs/release out=dist/release

[ -x $venv/bin/uv ] || { python3 -m venv $venv && $venv/bin/pip install --quiet uv; }
UV_SYSTEM_CERTS=1 $venv/bin/uv pip install --quiet --python $venv --group release
export PATH=$PWD/$venv/bin:$PATH

rm -rf $out
# The paths of this machine would otherwise be in every panic message.
export RUSTFLAGS="${RUSTFLAGS:-} --remap-path-prefix=${CARGO_HOME:-$HOME/.cargo}=cargo"
# torch's exceptions pass through the module, so it must use torch's unwinder, and not the one that Zig would build in.
unwinder=$(realpath "$(cc -print-file-name=libgcc_s.so.1)")
pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $out . --config-settings \
    "build-args=--zig --compatibility manylinux_${GLIBC/./_} --target $(uname -m)-unknown-linux-gnu --locked \
        -- -C link-arg=$unwinder"

wheel=$(echo $out/*.whl) unpacked=$(mktemp -d)
trap 'rm -rf "$unpacked"' EXIT
python -m zipfile --extract "$wheel" "$unpacked"
name=commtrace-$(cut -d- -f2 <<< "$wheel")-linux-$(uname -m)
mkdir "$unpacked/$name"
install "$unpacked"/*.data/scripts/* "$unpacked"/commtrace/libnccl_profiler_commtrace.so "$unpacked/$name"
cp LICENSE README.md "$unpacked/$name"

# maturin checks only the recorder's module against the wheel's tag.
needed=$(objdump --dynamic-syms "$unpacked/$name"/{commtrace,replay} "$unpacked"/commtrace/*.so |
    grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1)
if [ "$(printf '%s\n' "$needed" GLIBC_$GLIBC | sort -V | tail -1)" != GLIBC_$GLIBC ]; then
    echo "the executables and libraries need $needed, and the wheel's tag promises $GLIBC" >&2
    exit 1
fi
"$unpacked/$name/replay" examples/fsdp-8-ranks.msgpack --backend cpu --pace none --verify > /dev/null
if objdump --private-headers "$unpacked"/commtrace/*.abi3.so | grep 'NEEDED.*libpython' >&2; then
    echo "a module links libpython, and so fits only this Python" >&2
    exit 1
fi
PYTHONPATH=$unpacked python -c 'from commtrace._engine import run_worker'
tested=$(UV_SYSTEM_CERTS=1 uv run --quiet --no-project --isolated --with "$wheel" --with torch --with numpy \
    python -m commtrace._torch.self_test)
if [[ $tested != *"passed gpu"*"passed ops"* ]]; then
    echo "the wheel's native hook fails its self-test: $tested" >&2
    exit 1
fi

tar --create --gzip --owner=0 --group=0 --directory "$unpacked" --file "$out/$name.tar.gz" "$name"
(cd $out && sha256sum -- * > SHA256SUMS && ls -l)
