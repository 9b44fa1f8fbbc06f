"""What a killed command leaves behind, and who may read what `--force` writes."""

import contextlib
import os
import signal
import stat
import struct
from pathlib import Path

import pytest

import commtrace
from programs import Program, has_issued
from support import assert_goes, run, started

KILLED_AT_A_WRITE = ["env", "--default-signal=XFSZ", "prlimit", "--fsize=16", "--core=0"]


@pytest.fixture
def trace(tmp_path):
    program = Program(2)
    program.everywhere("all_reduce", 4)
    return program.save(tmp_path)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def assert_emptied(folder):
    assert_goes(lambda: os.listdir(folder))


def endless(trace):
    return ["replay", trace, "--backend", "cpu", "--repeat", 10**9]


def janitors(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if f"commtrace-janitor\0{folder}/".encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


@pytest.mark.parametrize("options", [[], ["--versus", "--compute-scale 2"]])
def test_a_killed_replay_leaves_nothing(trace, scratch, options):
    with started([*endless(trace), *options], {"TMPDIR": scratch}) as running:
        running.until(lambda: has_issued("all_reduce", scratch))
        running.process.kill()
    assert_emptied(scratch)


def test_the_next_replay_sweeps_up_only_what_is_abandoned(trace, scratch):
    with started(endless(trace), {"TMPDIR": scratch}) as running:
        running.until(lambda: has_issued("all_reduce", scratch))
        (folder,), (janitor,) = list(scratch.iterdir()), janitors(scratch)
        os.kill(janitor, signal.SIGKILL)
        start, boot, random = folder.name.rsplit("-", 2)
        others = {scratch / f"{folder.name}.saved", scratch / f"{start}-{'x' * len(boot)}-{random}"}
        for other in others:
            other.mkdir()
            (other / "file").touch()
        run(["replay", trace, "--backend", "cpu"], {"TMPDIR": scratch})
        assert set(scratch.iterdir()) == {folder, *others}
    assert folder.exists()
    run(["replay", trace, "--backend", "cpu"], {"TMPDIR": scratch})
    assert set(scratch.iterdir()) == others


@pytest.mark.parametrize("verb", [["import"], ["merge"], ["export", "--format", "execution-trace"]])
def test_a_command_that_is_killed_while_it_writes_leaves_nothing(trace, out, verb):
    run([*KILLED_AT_A_WRITE, "commtrace", *verb, trace, "-o", out / "result"], status=-signal.SIGXFSZ)
    assert_emptied(out)


def test_where_no_file_can_be_unnamed_a_draft_is_whole_or_gone_too(trace, out):
    # An unnamed file gets its name through /proc.
    hidden = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]
    if run([*hidden, "true"], status=None).returncode:
        pytest.skip("needs a user namespace in which to mount a tmpfs")
    (old := out / "old").touch(0o600)
    merge = ["commtrace", "merge", trace, "-o", old, "--force"]
    run([*hidden, *merge])
    assert (mode(old), os.listdir(out), len(commtrace.load(old).ops)) == (0o600, ["old"], 2)
    old.unlink()
    run([*hidden, *KILLED_AT_A_WRITE, *merge], status=-signal.SIGXFSZ)
    assert_emptied(out)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("old_mode", [0o600, 0o666])
@pytest.mark.parametrize("verb", [["merge"], ["dashboard"], ["replay", "--backend", "cpu"]])
def test_force_keeps_the_mode(trace, out, verb, old_mode):
    (old := out / "old").write_text("earlier")
    old.chmod(old_mode)
    run(["commtrace", *verb, trace, "-o", old, "--force"])
    assert (mode(old), old.read_bytes() == b"earlier", os.listdir(out)) == (old_mode, False, ["old"])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to give a file away")
def test_force_keeps_the_owner_and_the_group(trace, out):
    (old := out / "old").touch(0o640)
    os.chown(old, 1234, 5678)
    run(["commtrace", "merge", trace, "-o", old, "--force"])
    assert (old.stat().st_uid, old.stat().st_gid, mode(old)) == (1234, 5678, 0o640)


@pytest.mark.parametrize("attribute", ["access", "default"])
def test_force_neither_drops_an_acl_nor_adds_the_folders(trace, out, attribute):
    # The owner and one other user may read, and the file's group may not.
    entries = [(0x01, 6, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (old := out / "old").touch(0o640)
    try:
        os.setxattr(old if attribute == "access" else out, f"system.posix_acl_{attribute}", acl)
    except OSError:
        pytest.skip("needs a file system with ACLs")
    run(["commtrace", "merge", trace, "-o", old, "--force"])
    found = [os.getxattr(old, name) for name in os.listxattr(old) if "acl" in name]
    assert (mode(old), found) == (0o640, [acl] * (attribute == "access"))


def test_a_new_file_follows_the_umask(trace, out):
    run(["sh", "-c", 'umask 027; exec "$@"', "sh", "commtrace", "merge", trace, "-o", out / "new"])
    assert mode(out / "new") == 0o640


def test_force_keeps_an_export_private_also_in_a_rank_that_it_lacked(trace, out):
    export = ["commtrace", "export", trace, "--format", "execution-trace", "-o", out]
    run(export)
    first, second = out.iterdir()
    first.chmod(0o600)
    second.unlink()
    out.chmod(0o750)
    run([*export, "--force"])
    assert (mode(out), mode(first), mode(second)) == (0o750, 0o600, 0o600)


def test_the_shards_of_a_private_trace_are_private(out):
    (out / "trace.msgpack").touch(0o600)
    job = ["sh", "-c", 'stat -c %a "$COMMTRACE_DIR"']
    assert run(["commtrace", "record", "--force", "--", *job], cwd=out).stdout == "700\n"
    assert mode(out / "trace.msgpack") == 0o600
