#!/usr/bin/env bash
# Tests the recorder for aarch64 on another processor: builds its module with a cross compiler, and runs the self-test
# and real gloo jobs under qemu-user, with Debian's arm64 Python and torch's own wheel. It needs rustup, and Debian
# or another system whose apt sources have arm64 packages. It puts about 5 GB under .venvs/aarch64/.
#
#   scripts/test-aarch64.sh                     the self-test, and the tests of the native hook
#   scripts/test-aarch64.sh tests/direct -x     the self-test, and pytest with these arguments
#
# TORCH=torch==2.16.0 takes another release than the oldest, and QEMU_PAGESIZE=65536 gives the pages of a GH200.
set -euo pipefail
cd "$(dirname "$0")/.."

TARGET=aarch64-unknown-linux-gnu
OLDEST_TORCH=$(sed -n 's/^OLDEST_TORCH=//p' scripts/test.sh)
TESTS=(tests/recorder/test_{native_hook,nccl_backends,stacks,works}.py)

export UV_SYSTEM_CERTS=1 UV_HTTP_TIMEOUT=300
unset PYTHONDONTWRITEBYTECODE
venv=$PWD/.venvs/aarch64 built=${CARGO_TARGET_DIR:-target}
root=$venv/root uv=.venvs/tools/bin/uv

# unpack_arm64 PACKAGE... With all that they depend on. apt gets a state of its own, so the system's stays as it is.
unpack_arm64() {
    local state=$venv/apt
    mkdir -p "$state"/{lists,archives}/partial "$root.new" && touch "$state/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state")
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do dpkg --extract "$package" "$root.new"; done
    [ -e "$root.new/lib" ] || ln --symbolic usr/lib "$root.new/lib"
    mv "$root.new" "$root" && rm -r "$state"
}

source scripts/programs.sh
command -v qemu-aarch64 > /dev/null || from_apt qemu-user || lacks qemu-aarch64 qemu-user
command -v aarch64-linux-gnu-g++ > /dev/null || from_apt g++-aarch64-linux-gnu ||
    lacks aarch64-linux-gnu-g++ "GCC for aarch64"
[ -d "$(rustc --print target-libdir --target $TARGET)" ] || rustup target add $TARGET
[ -d "$root" ] || unpack_arm64 python3 libstdc++6
[ -x $uv ] || { python3 -m venv .venvs/tools && .venvs/tools/bin/pip install --quiet uv; }

python=$(readlink "$root/usr/bin/python3")
packages=$venv/lib/$python/site-packages
$uv pip install --quiet --target "$packages" --python-platform aarch64-manylinux_2_28 \
    --python-version "${python#python}" --only-binary :all: --group test "${TORCH:-torch==$OLDEST_TORCH}"

# The jobs start sys.executable, which is this script, so the kernel need not know of qemu.
mkdir -p "$venv/bin"
echo "home = $root/usr/bin" > "$venv/pyvenv.cfg"
printf '#!/bin/sh\nexec qemu-aarch64 -L "%s" -0 "%s" "%s" "$@"\n' \
    "$root" "$venv/bin/python" "$root/usr/bin/$python" > "$venv/bin/python"
chmod +x "$venv/bin/python"
ln --symbolic --force "$(command -v aarch64-linux-gnu-gcc)" "$venv/bin/cc"
ln --symbolic --force "$(command -v aarch64-linux-gnu-g++)" "$venv/bin/c++"

# The executables, which read the traces, are this machine's own.
cargo build --quiet --locked --workspace --lib --bins
ln --symbolic --force --relative --target-directory "$venv/bin" "$built"/debug/{commtrace,replay}
PYO3_BUILD_EXTENSION_MODULE=1 CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    cargo build --quiet --locked --target $TARGET --package commtrace-hook --package commtrace-nccl-plugin

rm -rf "$packages/commtrace"
cp --recursive --preserve=timestamps python/commtrace python/commtrace-activate.pth "$packages"
rm -f "$packages"/commtrace/*.so
cp --preserve=timestamps "$built/$TARGET/debug/lib_native.so" "$packages/commtrace/_native.abi3.so"
cp "$built/$TARGET/debug/libnccl_profiler_commtrace.so" "$packages/commtrace"

# torch 2.16 crashes on import where the kernel describes another processor. These describe Grace's, a Neoverse V2.
identification=$root/sys/devices/system/cpu/cpu0/regs/identification
mkdir -p "$identification" && echo 0x00000000410fd4f0 > "$identification/midr_el1"
printf 'processor\t: %d\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd4f\nCPU revision\t: 0\n\n' \
    $(seq 0 $(($(nproc --all) - 1))) > "$venv/cpuinfo"

# emulate ARGUMENT... Runs Python in a mount namespace of its own, which has that /proc/cpuinfo.
emulate() {
    PATH=$venv/bin:$PATH unshare --map-root-user --mount \
        sh -c 'mount --bind "$0" /proc/cpuinfo && exec python "$@"' "$venv/cpuinfo" "$@"
}

GLOO_SOCKET_IFNAME=lo emulate -m commtrace._torch.self_test | tee "$venv/self-test"
[ "$(grep --count ^passed "$venv/self-test")" = 2 ]
[ $# -gt 0 ] || set -- "${TESTS[@]}"
emulate -m pytest "$@"
