"""The commands in the README and the manual run as they are written, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from diagnoses import forked
from importing.written import hang, profile, save
from programs import Program
from runs import Call, steady
from support import JOBS, run, warm

REPOSITORY = Path(__file__).parents[1]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]
# What needs a cluster, a library or a program that is not here. Such a command's options must still parse.
ELSEWHERE = ("--rendezvous", "--no-python", "--nccl other/", "hccl", "all_reduce_perf", "./solver", "srun ")
ELSEWHERE += ("vllm serve", "sglang.launch_server")
# What only takes time.
SHORTER = {"--soak 2h": "--soak 1s", "--soak 10000": "--soak 10", "--hang-timeout 120": "--hang-timeout 8"}
# The exit code is 0, unless a line has one of these.
AT_FAULT = ("check dumps/", "check shards/", "watch shards/", "faults.py", "record --hang-timeout 120")
TRAIN = """
import os, torch, torch.distributed as dist, commtrace
from common import start
rank, _, _ = start("gloo")
for step in range(110 if "COMMTRACE_STEPS" in os.environ else 12):
    if rank != 2 or step != 3 or "COMMTRACE_HANG_TIMEOUT" not in os.environ:
        dist.all_reduce(torch.ones(64))
    dist.broadcast(torch.ones(8), 0)
    commtrace.step()
dist.destroy_process_group()
"""


def blocks(page):
    """The command lines of each of the page's shell blocks that run one of the two executables."""
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        lines = text.replace("\\\n", "").splitlines()
        if language == "console":
            lines = [line[2:] for line in lines if line.startswith("$ ")]
        elif language != "sh":
            continue
        ours = [line for line in lines if re.search(r"(^| )(commtrace [a-z]+|replay) ", line.partition(" # ")[0] + " ")]
        if ours := [line for line in ours if not line.startswith(("cargo", "export "))]:
            yield ours


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with all that the manual takes the reader to have, and a torchrun that is quick to start."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("examples", "tests"):
        (folder / name).symlink_to(REPOSITORY / name)
    (folder / "train.py").write_text(TRAIN)
    (folder / "serve.py").write_text("")
    (kernels,) = re.findall(r"^# kernels.py\n(.*?)^```", (REPOSITORY / "docs/torch.md").read_text(), re.M | re.S)
    (folder / "kernels.py").write_text(kernels)
    launcher = shlex.join(map(str, warm(JOBS / "forked.py")))
    (folder / "torchrun").write_text(f'#!/bin/sh\nshift\nexec {launcher} "$@"\n')
    (folder / "torchrun").chmod(0o755)

    job, env = forked(folder / "train.py", ranks=8), {"PYTHONPATH": JOBS}
    run(["commtrace", "record", "--dir", "healthy", "-o", "trace.msgpack", "--", *job], env, cwd=folder)
    shutil.copy(next(folder.glob("healthy/*-rank0-*")), folder / "rank0.shard")
    for name in ("good", "bad"):
        run(["commtrace", "record", "--data", "-o", f"{name}.msgpack", "--", *job], env, cwd=folder)
    stuck = ["commtrace", "record", "--dir", "shards", "-o", "hung.msgpack", "--hang-timeout", 5, "--", *job]
    run(stuck, env, status=3, cwd=folder)

    timed = steady(Call(mib=1, compute_ms=1, transfer_ms=1), steps=24).save(folder, "timed.jsonl")
    for name in ("before", "after", *(f"{place}/{it}" for place in ("nightly", "old", "tonight") for it in "abc")):
        (path := folder / f"{name}.msgpack").parent.mkdir(exist_ok=True)
        run(["commtrace", "import", timed, "-o", path])
    save(folder / "dumps", hang())
    for node in (0, 1):
        run(["tar", "czf", f"node{node}.tar.gz", *(f"dumps/trace_{2 * node + rank}" for rank in (0, 1))], cwd=folder)
    profile(folder / "rank0.json", 0, 8, [8, 16])
    run(["gzip", folder / "rank0.json"])
    (folder / "logs").mkdir()
    shutil.copy(folder / "trace.msgpack", folder / "logs")
    return folder


def parse_only(line, folder):
    """A command that is given an option which it lacks names the first such option, so all before that are good."""
    ours = re.search(r"(commtrace \w+|(?<= )replay|^replay) .*?(?= -- |$)", line.partition(" # ")[0])[0]
    result = run(["sh", "-c", f"first=node0 shards=shards; {ours} --no-such-option"], status=2, cwd=folder)
    assert "unexpected argument '--no-such-option'" in result.stderr, line


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))], ids=lambda page: page.name)
def test_the_commands_run(page, files, tmp_path):
    folder = shutil.copytree(files, tmp_path / "work", symlinks=True)
    env = {"PYTHONPATH": JOBS}
    for lines in blocks(page):
        if page.name == "README.md":
            shutil.copy(files / "trace.msgpack", folder)
        for line in lines:
            if any(words in line for words in ELSEWHERE):
                parse_only(line, folder)
                continue
            if "=kernels.py" in line:
                run(["commtrace", "import", dispatching(folder), "-o", folder / "trace.msgpack", "--force"])
            # Each example starts afresh, so none has to pass --force.
            written = re.search(r" -o (\S+)", line) or re.match(r"commtrace record()", line)
            if written:
                (folder / (written[1] or "trace.msgpack")).unlink(missing_ok=True)
            at_fault = any(words in line for words in AT_FAULT) or (page.name == "hangs.md" and " check " in line)
            for long, short in SHORTER.items():
                line = line.replace(long, short)
            result = run(["bash", "-c", f"PATH=$PWD:$PATH; {line}"], env, status=None, cwd=folder)
            # A comparison of two real runs can come out either way.
            wanted = (3,) if at_fault else (0, 4) if "--versus" in line else (0,)
            assert result.returncode in wanted, f"{line}\n{result.stdout[-2000:]}\n{result.stderr[-3000:]}"


def dispatching(folder):
    program = Program(2)
    program.everywhere("custom", 8, name="dispatch", like="all_to_all")
    return program.save(folder, "dispatch.jsonl")


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [
        (path, anchor) for path, anchor in targets if not path.exists() or (anchor and anchor not in anchors(path))
    ] == []
