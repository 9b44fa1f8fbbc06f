"""The PEP 517 backend: maturin's, which builds one module, and the executables, the engine and the NCCL plugin."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None

# maturin puts this folder into the wheel, and an installer puts its scripts on the PATH.
DATA = Path("commtrace._native.data")
CRATES = ["commtrace-cli", "commtrace-engine-python", "commtrace-nccl-plugin"]
# Where each library goes, by cargo's name for it.
LIBRARIES = {
    "lib_engine.so": Path("python/commtrace/_engine.abi3.so"),
    "libnccl_profiler_commtrace.so": Path("python/commtrace/libnccl_profiler_commtrace.so"),
}


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with _executables(config_settings):
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _executables(config_settings):
        return str(maturin.build_editable(wheel_directory, config_settings, metadata_directory))


def _cargo_command(arguments: list[str]) -> list[str]:
    """Builds with the profile, target and glibc that maturin's `arguments` ask for."""
    options = dict(itertools.pairwise(arguments))
    verb, target = "build", options.get("--target")
    if "--zig" in arguments:
        verb = "zigbuild"
        if glibc := re.fullmatch(r"manylinux_(\d+)_(\d+)", options.get("--compatibility", "")):
            target = target and f"{target}.{glibc[1]}.{glibc[2]}"
    command = ["cargo", verb, *(f"--package={crate}" for crate in CRATES)]
    return [*command, "--profile", options.get("--profile", "release"), *(["--target", target] if target else [])]


@contextmanager
def _executables(settings: Settings) -> Iterator[None]:
    """Build the executables into the wheel's data and the libraries into the package."""
    if not shutil.which("cargo"):
        raise SystemExit("building commtrace needs Rust, and found no cargo on the PATH; install Rust with rustup")
    command = _cargo_command(" ".join(maturin.get_maturin_pep517_args(settings)).replace("=", " ").split())
    # As maturin does for its own module, which must not link libpython either.
    env = {"PYO3_PYTHON": sys.executable, **os.environ, "PYO3_BUILD_EXTENSION_MODULE": "1"}
    command.append("--message-format=json-render-diagnostics")
    build = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
    scripts = DATA / "scripts"
    shutil.rmtree(DATA, ignore_errors=True)
    scripts.mkdir(parents=True)
    try:
        for message in map(json.loads, build.stdout.splitlines()):
            if message.get("executable"):
                shutil.copy(message["executable"], scripts)
            for built in message.get("filenames", ()):
                if place := LIBRARIES.get(Path(built).name):
                    place.unlink(missing_ok=True)  # a running job may have it mapped
                    shutil.copy(built, place)
        yield
    finally:
        shutil.rmtree(DATA)
