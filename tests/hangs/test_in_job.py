"""A job with only COMMTRACE_DIR set explains its own hang in its log, once, and a healthy one says nothing."""

import contextlib
import json
import os
import re
import signal
import time
from dataclasses import dataclass

import pytest

import commtrace
import stand_in
from corpus.jobs import faults
from diagnoses import HANG_TIMEOUT_S, forked, marked_site, marked_sites, verdicts
from hosts import hosts, rank_variables
from slow_hosts import Allocation
from support import JOBS, freezing_library, has_gpu, python, run, started, torchrun, warm
from traces import load_if_there

JOB = "in_job.py"
ENDS = ("the job is left as it is", "now exits with status 3")
# These wait for a rank that may yet come, so nothing proves them before the hang timeout.
AT_THE_TIMEOUT = ("stalled_in_mesh", "heartbeat_goes_on", "key_never_set", "late_to_init")
# gloo would read the first attempt's addresses from the agent's store.
RESTARTED = """
import os, torch, torch.distributed as dist
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
dist.recv(torch.ones(1), 1 - rank)
"""
long = pytest.mark.long


@dataclass
class Report:
    text: str
    age_s: int
    kind: str
    culprits: list
    site: str | None

    def shows(self, site):
        """It may be the line that calls a helper."""
        return self.site == site or bool(re.search(rf"called from {site}\b", self.text))


def reports(log):
    """The diagnoses that are whole."""
    found = []
    for text in log.split("commtrace: the job hangs.")[1:]:
        if any(end in text for end in ENDS):
            kind, ranks, site = re.search(r"error: (\w+)(?: on ranks? ([-\d, ]*\d))?(?: at (\S+))?", text).groups()
            spans = [[int(end) for end in span.split("-")] for span in (ranks or "").split(",") if span]
            culprits = [rank for span in spans for rank in range(span[0], span[-1] + 1)]
            age_s = int(re.search(r"stood still for (\d+) s", text)[1])
            found.append(Report(" ".join(text.split()), age_s, kind, culprits, site))
    return found


def log_of(*commands):
    return "".join(command.result().stderr for command in commands)


def only_report(*commands, linger_s=1):
    """Nothing is ended, though a rank that has done its part may finish."""
    commands[0].until(lambda: reports(log_of(*commands)), 120)
    time.sleep(linger_s)
    (report,) = reports(log_of(*commands))
    assert {command.process.poll() for command in commands} in ({None}, {None, 0}), log_of(*commands)
    return report


@contextlib.contextmanager
def on_four_hosts(tmp_path, arguments, env):
    """One rank a host, each with a folder of its own."""
    with hosts(4) as four, contextlib.ExitStack() as stack:
        commands = []
        for rank, host in enumerate(four):
            own = {"COMMTRACE_DIR": tmp_path / host.name, "NCCL_SOCKET_IFNAME": "eth0", "NCCL_HOSTID": host.name}
            command = host.runs(*python(*arguments))
            commands.append(stack.enter_context(started(command, rank_variables(four, rank) | own | env)))
        yield four, commands


@contextlib.contextmanager
def on_one_host(tmp_path, arguments, env):
    with started(forked(*arguments), {"COMMTRACE_DIR": tmp_path} | env) as job:
        yield None, [job]


def cases(is_wanted):
    for job in (job for script in ("faults", "harder_faults") for job in faults(script) if is_wanted(job)):
        is_short = job.name == "last_stage_skips"
        yield pytest.param(job, id=job.id, marks=pytest.mark.gpu if job.backend != "gloo" else () if is_short else long)


def hangs(job):
    seen = job.expected["seen"]
    return seen.get("nccl" if job.name == "eager_subgroup" else job.backend) == "hangs"


@pytest.mark.parametrize("job", list(cases(hangs)))
def test_a_hang_is_explained_with_no_shared_folder(tmp_path, job):
    timeout_s = 2 * HANG_TIMEOUT_S["gloo"] if job.name in AT_THE_TIMEOUT else None
    env = {"COMMTRACE_HANG_TIMEOUT": timeout_s} if timeout_s else {}
    with on_four_hosts(tmp_path, job.arguments, env) as (_, commands):
        report = only_report(*commands)
    expected, sites = job.expected, marked_sites(f"{job.script}.py", job.name)
    print(f"{job.id}: {report.kind} on {report.culprits} at {report.site} after {report.age_s} s")
    assert report.kind in expected["kinds"], report.text
    assert set(expected["culprits"]) <= set(report.culprits), report.text
    assert set(report.culprits) <= {*expected["culprits"], *expected.get("may_also_blame", [])}, report.text
    if job.name == "late_to_init":
        assert (report.site, "which did not answer" in report.text) == (None, True)
    else:
        assert not sites or any(map(report.shows, sites)), report.text
    assert report.age_s >= (timeout_s or 3)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("holds_the_gil", "rank_stalled"),
        pytest.param("holds_the_store", "rank_stalled", marks=long),
        pytest.param("never_stands_still", "missing_op", marks=long),
    ],
)
def test_a_culprit_answers_wherever_it_is(tmp_path, backend, name, kind):
    env = {"COMMTRACE_HANG_TIMEOUT": HANG_TIMEOUT_S[backend]}
    with on_one_host(tmp_path, [JOB, name, "--backend", backend], env) as (_, commands):
        report = only_report(*commands)
    assert (report.kind, report.culprits, report.shows(marked_site(JOB, name))) == (kind, [1], True), report.text


@pytest.mark.gpu
def test_a_link_that_is_cut_is_named_in_the_log(tmp_path):
    env = {"COMMTRACE_NCCL_DIRECT": 1, "COMMTRACE_HANG_TIMEOUT": 10}
    with on_four_hosts(tmp_path, ["links.py", "all_reduce", "nccl", 10**6], env) as (four, commands):
        commands[0].until(lambda: "under way" in commands[0].result().stdout)
        with Allocation(four, [], []).cut(1, 2):
            report = only_report(*commands)
    assert (report.kind, report.culprits) == ("unexplained_hang", [1, 2]), report.text
    assert "from rank 1 on host1 to rank 2 on host2" in report.text


@long
def test_without_a_hang_timeout_the_diagnosis_comes_before_the_groups_own(tmp_path, backend):
    command = forked(JOB, "has_a_short_timeout", "--backend", backend)
    log = run(command, {"COMMTRACE_DIR": tmp_path, "COMMTRACE_ON_HANG": "abort"}, status=1).stderr
    (report,) = reports(log)
    assert (report.kind, report.culprits, report.site) == ("rank_stalled", [1], marked_site(JOB, "has_a_short_timeout"))
    assert (12 <= report.age_s < 15, "exit code 3" in log) == (True, True), log


@long
@pytest.mark.skipif(has_gpu(), reason="the stand-in takes the place of a driver")
@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {}, ("missing_op", [2])),
        (
            ["--fixed"],
            {"STAND_IN_INCOMPLETE": "AllReduce:3", "COMMTRACE_HANG_TIMEOUT": 8},
            ("unexplained_hang", [0, 1, 2, 3]),
        ),
    ],
    ids=["skipped", "incomplete"],
)
def test_a_hang_on_the_device_is_explained(stand_in_server, tmp_path, flags, env, expected):
    arguments = ["faults.py", "skipped_step", "--backend", "nccl", *flags]
    with on_one_host(tmp_path, arguments, stand_in_server | stand_in.for_torch() | env) as (_, commands):
        report = only_report(*commands)
    assert (report.kind, report.culprits) == expected, report.text


@long
def test_a_rank_that_has_left_has_answered_ahead(tmp_path, backend):
    with on_one_host(tmp_path, [JOB, "leaves", "--backend", backend], {}) as (_, commands):
        report = only_report(*commands)
    assert (report.kind, report.culprits, report.shows(marked_site(JOB, "leaves"))) == ("missing_op", [1], True)


def test_a_rank_that_does_not_answer_is_named_without_a_line(tmp_path, backend):
    with on_one_host(tmp_path, [JOB, "frozen", "--backend", backend], {}) as (_, commands):
        report = only_report(*commands)
    assert (report.kind, report.culprits, report.site) == ("unexplained_hang", [2], None), report.text
    assert f"rank 2 ran on {os.uname().nodename}" in report.text


@long
def test_a_host_that_is_cut_off_is_named(tmp_path):
    with on_four_hosts(tmp_path, [JOB, "runs_on"], {}) as (four, commands):
        commands[2].until(lambda: (trace := load_if_there(tmp_path / "host2")) and len(trace.ranks[2].ops) > 100)
        run(four[2].runs("ip", "link", "set", "eth0", "down"))
        report = only_report(*commands)
    assert (report.culprits, report.site, "rank 2 ran on host2" in report.text) == ([2], None, True), report.text


@long
def test_the_tails_of_long_shards_are_enough(tmp_path):
    env = {"TESTS_STEPS": 60_000}
    with started(forked(JOB, "skips_late", ranks=2), env | {"COMMTRACE_DIR": tmp_path}) as job:
        job.until(lambda: reports(log_of(job)), 900)
        report = only_report(job)
    assert (report.kind, report.culprits, report.site) == ("missing_op", [1], marked_site(JOB, "skips_late"))
    assert "the trace is read from" in report.text or "only the ranks' last ops" in report.text


@long
def test_a_frozen_rank_that_hosts_the_store_is_named_through_the_folder(tmp_path):
    with on_one_host(tmp_path, [JOB, "frozen_with_the_store"], {"COMMTRACE_HANG_TIMEOUT": 5}) as (_, commands):
        report = only_report(*commands, linger_s=5)
    assert (report.culprits, report.site, "store at 127.0.0.1" in report.text) == ([0], None, True), report.text


def test_a_wait_that_ends_after_all_makes_room_for_the_next_hang(tmp_path):
    env = {"COMMTRACE_DIR": tmp_path / "shards", "COMMTRACE_HANG_TIMEOUT": 3, "TESTS_SIGNALS": tmp_path}
    with started(forked(JOB, "pauses_twice", ranks=3), env) as job:
        for count, rank in enumerate((1, 2), 1):
            job.until(lambda count=count: len(reports(log_of(job))) == count, 120)
            (tmp_path / f"rank{rank}").touch()
        assert job.process.wait(120) == 0
        found = reports(log_of(job))
    assert [(it.kind, it.culprits) for it in found] == [("rank_stalled", [1]), ("rank_stalled", [2])]
    assert "wait has ended after all" in found[0].text


def test_abort_ends_each_rank_with_3_and_leaves_the_hang_in_the_shards(tmp_path, backend):
    env = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_ON_HANG": "abort"}
    result = run(torchrun("faults.py", "other_root", "--backend", backend), env, status=1)
    assert [(it.kind, it.culprits) for it in reports(result.stderr)] == [("root_mismatch", [0])]
    assert set(re.findall(r"exitcode *: (-?\d+)", result.stderr)) - {"-15"} == {"3"}, result.stderr
    assert verdicts(tmp_path) == [("root_mismatch", "error", [0])]


@long
def test_abort_gives_3_on_every_host(tmp_path):
    env = {"COMMTRACE_ON_HANG": "abort", "COMMTRACE_HANG_TIMEOUT": 10}
    with on_four_hosts(tmp_path, ["faults.py", "stalled_in_mesh"], env) as (_, commands):
        assert [command.process.wait(120) for command in commands] == [3] * 4, log_of(*commands)
        assert [(it.kind, it.culprits) for it in reports(log_of(*commands))] == [("rank_stalled", [3])]


@long
def test_each_of_torchruns_attempts_is_explained_and_aborted(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    command = torchrun(tmp_path / "job.py", ranks=2, options=["--max-restarts=1"])
    result = run(command, {"COMMTRACE_DIR": tmp_path, "COMMTRACE_ON_HANG": "abort"}, status=1)
    assert [(it.kind, it.culprits) for it in reports(result.stderr)] == [("p2p_cycle", [0, 1])] * 2, result.stderr


@pytest.mark.parametrize(
    "options",
    [
        ["--on-hang", "abort"],
        pytest.param(["--hang-timeout", 5], marks=long),
        pytest.param(["--hang-timeout", 5, "--on-hang", "report"], marks=long),
    ],
    ids=str,
)
def test_under_record_the_diagnosis_is_printed_once(tmp_path, options):
    command = ["commtrace", "record", "-o", tmp_path / "trace", *options, "--", *forked("faults.py", "other_root")]
    assert run(command, status=3).stderr.count("error: root_mismatch on rank 0") == 1
    assert verdicts(tmp_path / "trace") == [("root_mismatch", "error", [0])]
    assert os.listdir(tmp_path) == ["trace"]


@pytest.mark.parametrize(
    ("name", "pause_s"), [("checkpoints_after_a_mismatch", 5), pytest.param("checkpoints", 60, marks=long)]
)
def test_a_checkpoint_is_no_hang(tmp_path, name, pause_s):
    env = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_ON_HANG": "abort", "TESTS_PAUSE": pause_s}
    assert "commtrace" not in run(forked(JOB, name), env).stderr


@pytest.mark.parametrize("job", [pytest.param(it.values[0], id=it.id, marks=[*it.marks, long]) for it in cases(bool)])
def test_a_healthy_twin_says_nothing(tmp_path, job):
    result = run(forked(*job.arguments, "--fixed"), {"COMMTRACE_DIR": tmp_path, "COMMTRACE_ON_HANG": "abort"})
    assert "commtrace" not in result.stderr


@pytest.mark.parametrize("way", ["unmarked", *(pytest.param(way, marks=long) for way in ("queue", "polls", "socket"))])
def test_an_idle_server_is_no_hang(tmp_path, way):
    env = {"COMMTRACE_DIR": tmp_path, "COMMTRACE_ON_HANG": "abort", "COMMTRACE_HANG_TIMEOUT": 2}
    with started(forked("small_server.py", way, "idles", ranks=2), env) as job:
        job.until(lambda: (trace := load_if_there(tmp_path)) and (trace.ranks[0].end.idle_ns or 0) > 5e9)
        assert "commtrace" not in log_of(job)


def with_own_store(tmp_path, *arguments):
    return run(warm(JOBS / "own_stores.py", tmp_path, *arguments))


def test_a_job_that_moves_leaves_the_store_alone_and_one_that_has_ended_leaves_no_keys(tmp_path):
    moving, waiting, ended = map(json.loads, with_own_store(tmp_path, "keys").stdout.splitlines())
    assert (moving, "state" in waiting, ended) == (["rank-0", "rank-1"], True, [])


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=long)], ids=["killed", "frozen"])
def test_a_job_is_unharmed_by_the_loss_of_its_store(tmp_path, how):
    assert "commtrace" not in with_own_store(tmp_path, "loses", int(how)).stderr
    assert [rank.end.state for rank in commtrace.load(tmp_path / "shards").ranks] == ["finished"] * 2
    assert [path.suffix for path in (tmp_path / "shards").iterdir()] == [".shard"] * 2


@long
@pytest.mark.parametrize("store", ["file", "without_libuv", "again"])
def test_a_hang_is_explained_through_another_store(tmp_path, store):
    log = with_own_store(tmp_path, "hangs", store).stderr
    assert [(it.kind, it.culprits) for it in reports(log)] == [("p2p_cycle", [0, 1])], log
    assert ("does not answer" in log, list(tmp_path.rglob(".commtrace-*"))) == (False, [])


@long
def test_a_store_that_could_run_out_of_files_is_spared(tmp_path):
    log = with_own_store(tmp_path, "hangs", "few_files").stderr
    assert (log.count("`ulimit -n` is 128"), [it.kind for it in reports(log)]) == (1, ["p2p_cycle"]), log


@long
def test_without_the_executable_a_wait_is_a_hang_at_the_timeout(tmp_path):
    log = with_own_store(tmp_path, "hangs", "no_executable").stderr
    assert (log.count("the job hangs"), "It has waited for the hang timeout" in log) == (1, True), log


@long
def test_a_stalled_folder_holds_up_no_diagnosis(tmp_path):
    shim, gate, folder = freezing_library(tmp_path), tmp_path / "frozen", tmp_path / "shared"
    gate.touch()
    env = {"LD_PRELOAD": shim, "FROZEN_FOLDER": folder, "FROZEN_WHILE": gate, "COMMTRACE_DIR": folder}
    with started(forked("faults.py", "skipped_step"), env | {"COMMTRACE_SPOOL": tmp_path / "local"}) as job:
        report = only_report(job)
    assert (report.kind, report.culprits, folder.exists()) == ("missing_op", [2], False)


def test_an_unknown_action_is_refused(tmp_path):
    result = run(["commtrace", "record", "--on-hang", "restart", "--", "true"], status=2, cwd=tmp_path)
    assert "report, abort, off" in result.stderr
    with pytest.raises(ValueError, match="report, abort, off"), commtrace.record(tmp_path, on_hang="restart"):
        pass
