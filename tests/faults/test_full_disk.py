"""A disk that fills up under `record`, `merge` and `replay`."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import commtrace
from diagnoses import check, exit_code, forked
from programs import Program, show
from support import run, started

EARLIER = b"an earlier trace"
STEPS, OPS_A_STEP = 100, 300


@dataclass
class Disk:
    """A small file system of its own or, since that cannot be mounted everywhere, a limit on the size of files."""

    folder: Path
    is_real: bool

    def leaving(self, room):
        """The start of a command that has only `room` bytes to write to."""
        if self.is_real:
            (self.folder.parent / "ballast").write_bytes(bytes(shutil.disk_usage(self.folder).free - room))
            return []
        return ["env", "--ignore-signal=XFSZ", "prlimit", f"--fsize={room}:unlimited"]

    @property
    def complaint(self):
        return ("no storage space", "No space left on device") if self.is_real else ("ile too large",)

    def is_blamed_in(self, text):
        return any(words in text for words in self.complaint)

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}


@pytest.fixture(params=["tmpfs", "limit"])
def disk(request, tmp_path):
    (place := tmp_path / "disk").mkdir()
    if request.param == "limit":
        yield Disk(place, is_real=False)
        return
    # The mount is private to the namespace, and goes with it.
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && "$@"', place]
    if run([*mount, "true"], status=None).returncode:
        pytest.skip("needs a user namespace in which to mount a tmpfs")
    with started([*mount, "sh", "-c", "echo mounted; exec sleep 3600"]) as holder:
        holder.until(lambda: holder.result().stdout)
        (folder := Path(f"/proc/{holder.process.pid}/root{place}/files")).mkdir()
        yield Disk(folder, is_real=True)


@pytest.fixture(scope="module")
def long_trace(tmp_path_factory):
    program = Program(2)
    for count in range(1, 8001):
        program.everywhere("all_reduce", count)
    return program.save(tmp_path_factory.mktemp("long"))


def job():
    return forked("long_run.py", STEPS, "--ops", OPS_A_STEP, ranks=2)


def test_the_job_goes_on_when_its_shards_fill_the_disk(disk, tmp_path):
    (disk.folder / "earlier.msgpack").write_bytes(EARLIER)
    trace, limit = tmp_path / "trace.msgpack", disk.leaving((300 << 10) * (1 + disk.is_real))
    result = run(["commtrace", "record", "-o", trace, "--dir", disk.folder, "--", *limit, *job()])
    assert len(result.stdout.split()) == 2, "each rank has taken all its steps"
    warnings = [line for line in result.stderr.splitlines() if line.startswith("commtrace:")]
    assert [disk.is_blamed_in(it) and it.endswith("the job goes on unrecorded") for it in warnings] == [True, True]
    for rank in commtrace.load(trace).ranks:
        assert OPS_A_STEP < len(rank.ops) < STEPS * OPS_A_STEP
        assert (rank.end.state, "recording stopped" in rank.end.reason) == ("unknown", True)
    assert exit_code(check(trace)) == 1
    assert disk.files()["earlier.msgpack"] == EARLIER


def test_record_keeps_the_shards_of_a_trace_that_does_not_fit(disk, tmp_path):
    (trace := disk.folder / "trace.msgpack").write_bytes(EARLIER)
    # On the real disk, it is the job that takes the last of the room.
    fill = ["sh", "-c", '"$@" && ! cat /dev/zero > "$0"', disk.folder.parent / "ballast"]
    limit, wrapper = ([], fill) if disk.is_real else (disk.leaving(4096), ["prlimit", "--fsize=unlimited"])
    result = run([*limit, "commtrace", "record", "-o", trace, "--force", "--", *wrapper, *job()], status=1)
    (shards,) = disk.folder.glob("commtrace-shards-*")
    assert disk.is_blamed_in(result.stderr.partition("error: ")[2])
    assert f"The shards are kept in {shards}" in result.stderr
    assert disk.files() == {"trace.msgpack": EARLIER}
    run(["commtrace", "merge", shards, "-o", tmp_path / "later.msgpack"])
    assert [rank["ops"]["all_reduce"] for rank in show(tmp_path / "later.msgpack")["ranks"]] == [STEPS * OPS_A_STEP] * 2


@pytest.mark.parametrize("earlier", [{}, {"out.msgpack": EARLIER}])
def test_merge_writes_all_or_nothing(disk, long_trace, earlier):
    for name, content in earlier.items():
        (disk.folder / name).write_bytes(content)
    merge = ["commtrace", "merge", long_trace, "-o", disk.folder / "out.msgpack", "--force"]
    result = run([*disk.leaving(4096), *merge], status=1)
    assert f"cannot write {disk.folder}/out.msgpack" in result.stderr
    assert disk.is_blamed_in(result.stderr)
    assert disk.files() == earlier


@pytest.mark.parametrize("disk", ["tmpfs"], indirect=True)
def test_a_replay_that_cannot_be_saved_still_gives_its_result(disk, long_trace, scratch):
    (saved := disk.folder / "run.msgpack").write_bytes(EARLIER)
    replay = ["replay", long_trace, "--backend", "cpu", "-o", saved, "--force", "--json"]
    result = run([*disk.leaving(4096), *replay], {"TMPDIR": scratch}, status=1)
    assert '"ops_replayed": 16000' in result.stdout
    assert disk.is_blamed_in(result.stderr)
    assert (disk.files(), os.listdir(scratch)) == ({"run.msgpack": EARLIER}, [])


@pytest.mark.parametrize("room", [4096, 400 << 10])
def test_a_replay_whose_own_records_fill_the_disk_says_so(disk, long_trace, room):
    (saved := disk.folder / "run.msgpack").write_bytes(EARLIER)
    replay = ["replay", long_trace, "--backend", "cpu", "--repeat", 4, "-o", saved, "--force"]
    result = run([*disk.leaving(room), *replay], {"TMPDIR": disk.folder}, status=1)
    assert disk.is_blamed_in(result.stderr)
    assert (os.listdir(disk.folder), saved.read_bytes()) == (["run.msgpack"], EARLIER)


def test_a_self_test_that_had_no_room_is_not_held_against_torch(disk, tmp_path):
    one_step, env = forked("long_run.py", 1, ranks=2), {"XDG_CACHE_HOME": tmp_path / "cache"}
    run([*disk.leaving(8192), *one_step], env | {"COMMTRACE_DIR": tmp_path / "first", "TMPDIR": disk.folder})
    run(one_step, env | {"COMMTRACE_DIR": tmp_path / "second"})
    assert [rank.events("process")[0]["hook"] for rank in commtrace.load(tmp_path / "second").ranks] == ["native"] * 2
