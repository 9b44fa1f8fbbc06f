"""The generated traces, and the builds that write and read them."""

import hashlib
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Release 0.2.0.
OLD_COMMIT = "7567364"
CULPRIT = 5
FINDINGS = {None: [], "skip": ["missing_op"], "size": ["size_mismatch"], "stall": ["rank_stalled"]}


@dataclass(frozen=True)
class Shape:
    # The generator's flags, of which a later one wins.
    flags: str
    # Those that make it ten times as large.
    tenfold: str = ""
    # The kind of the one error that was planted.
    fault: str | None = None

    @property
    def settings(self) -> dict[str, str]:
        return {flag.partition("=")[0]: flag for flag in self.flags.split()}

    @property
    def ranks(self) -> int:
        return int(self.settings["--ranks"].partition("=")[2])

    def sized(self, size: int) -> "Shape":
        return self if size == 1 else replace(self, flags=f"{self.flags} {self.tenfold}")


SHAPES = {
    "mesh": Shape("--ranks=1024 --ops=2000", "--ops=20000"),
    "experts": Shape("--job=experts --seed=1 --ranks=256 --pp=1 --ops=480", "--ops=4800"),
    "pipeline": Shape("--job=pipeline --seed=1 --ranks=256 --tp=4 --pp=16 --ops=4000", "--ops=40000"),
    "groups": Shape(
        "--job=groups --seed=1 --ranks=1000 --pp=5 --groups=20400 --members-only --ops=400",
        "--ranks=10000 --groups=204000",
    ),
    "sites": Shape(
        "--job=sites --seed=1 --ranks=4 --tp=2 --pp=1 --sites=20000 --ops=160000", "--sites=200000 --ops=1600000"
    ),
    "pair": Shape("--job=sites --seed=1 --ranks=2 --tp=2 --pp=1 --ops=500000", "--ops=5000000"),
    "early-fault": Shape("--seed=1 --ranks=128 --ops=8000 --wrong-dtype=3", "--ops=80000", "dtype_mismatch"),
    "hung": Shape(
        "--job=sites --seed=1 --ranks=10000 --pp=5 --members-only --sites=4 --ops=20 --hang=stall",
        "--ranks=100000",
        "rank_stalled",
    ),
    "graphs": Shape("--seed=1 --ranks=8 --pp=1 --graph-ops=64 --ops=4000000", "--ops=40000000"),
    "server": Shape("--job=server --seed=1 --ranks=8 --pp=1 --ops=125000", "--ops=1250000"),
}


def cargo_build(source: Path, package: str, executable: str) -> Path:
    command = ["cargo", "build", "-q", "--release", "-p", package, "--bin", executable, "--target-dir", "target"]
    subprocess.run(command, cwd=source, check=True)
    return source / "target/release" / executable


def build_generator(source: Path = ROOT) -> Path:
    return cargo_build(source, "commtrace-generator", "generate")


def old_source(folder: Path) -> Path:
    """Release 0.2.0, with today's generator among its crates."""
    source = folder / OLD_COMMIT
    if not source.exists():
        archive = folder / "old.tar"
        subprocess.run(["git", "archive", f"--prefix={OLD_COMMIT}/", "-o", archive, OLD_COMMIT], cwd=ROOT, check=True)
        subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
        archive.unlink()
    shutil.copytree(ROOT / "benchmarks/generator", source / "replayer/generator", dirs_exist_ok=True)
    return source


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


class Build:
    """A `commtrace`, and inputs in the format that it writes."""

    def __init__(self, commtrace: Path, generator: Path, folder: Path) -> None:
        self.commtrace, self.generator = commtrace, generator
        # Inputs are kept for as long as the generator, and so the format, is the same.
        digest = hashlib.sha256()
        with generator.open("rb") as executable:
            while block := executable.read(2**16):
                digest.update(block)
        self.folder = folder / f"inputs-{digest.hexdigest()[:12]}"

    def input(self, shape: Shape, form: str = "msgpack") -> Path:
        """The shape as `msgpack`, `shards` or `jsonl`."""
        flags = list(shape.settings.values())
        commands: dict[str, Callable[[], list[str | Path]]] = {
            "msgpack": lambda: [self.generator, *flags],
            "shards": lambda: [self.generator, *flags, "--shards"],
            "jsonl": lambda: [self.commtrace, "export", self.input(shape), "--format=jsonl", "-o"],
        }
        path = self.folder / f"{''.join(flags).strip('-')}.{form}"
        if not path.exists():
            part = path.with_name(f"{path.name}.part")
            self.folder.mkdir(parents=True, exist_ok=True)
            remove(part)
            subprocess.run([*commands[form](), part], check=True, stdout=subprocess.DEVNULL)
            part.rename(path)
        return path
