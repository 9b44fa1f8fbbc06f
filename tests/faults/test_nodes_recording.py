"""Several `record` commands with one `-o`, as under srun.

Real jobs run on hosts of their own. For the order of events, a shell stands in for each node's ranks, and puts shards
that were recorded earlier into the folder.
"""

import contextlib
import os
import shlex
import signal

import pytest

import commtrace
from diagnoses import forked, verdicts
from hosts import hosts, rank_variables
from programs import show
from support import python, run, started

STEPS = 3
SHARDS = "commtrace-shards-trace.msgpack"


def all_reduces(path):
    return [sum(op.kind == "all_reduce" for op in rank.ops) for rank in commtrace.load(path).ranks]


def finish(*commands):
    return [command.process.wait(300) for command in commands]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def on_two_hosts(out):
    """Records long_run.py with one rank a host, and gives the commands' statuses and what they said."""

    def record(options, *job):
        with hosts(2) as both, contextlib.ExitStack() as stack:
            commands = []
            for rank, host in enumerate(both):
                command = ["commtrace", "record", *options[rank], "--", *python("long_run.py", STEPS, *job)]
                commands.append(stack.enter_context(started(host.runs(*command, cwd=out), rank_variables(both, rank))))
            return finish(*commands), "".join(command.result().stderr for command in commands)

    return record


def test_two_hosts_give_one_trace(on_two_hosts, out):
    statuses, said = on_two_hosts([[], []])
    assert (statuses, os.listdir(out)) == ([0, 0], ["trace.msgpack"]), said
    trace = out / "trace.msgpack"
    assert (all_reduces(trace), verdicts(trace)) == ([STEPS] * 2, [])
    assert [rank["host"] for rank in show(trace)["ranks"]] == ["host0", "host1"]
    assert (said.count("wrote trace.msgpack: 2 ranks"), "warning: " in said) == (1, False), said


def test_a_hang_that_one_host_sees_ends_both_and_blames_neither_for_that(on_two_hosts, out):
    # Rank 1 sleeps outside any op, so its own command never sees a hang.
    statuses, said = on_two_hosts([["--hang-timeout", 5, "--spool", "on"]] * 2, "--skip", STEPS - 1)
    assert (statuses, os.listdir(out)) == ([3, 3], ["trace.msgpack"]), said
    assert verdicts(out / "trace.msgpack") == [("rank_stalled", "error", [1])]
    assert [rank.end.state for rank in commtrace.load(out / "trace.msgpack").ranks] == ["stalled"] * 2


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """By its number of steps, the shards of a world of two ranks. The one with fewer is older."""
    found = {}
    for steps in (1, 2):
        folder = tmp_path_factory.mktemp("world")
        run(forked("long_run.py", steps, ranks=2), {"COMMTRACE_DIR": folder})
        found[steps] = sorted(folder.iterdir())
    return found


class Node:
    """A `record` command whose job leaves these shards at once, and exits when it is told to."""

    def __init__(self, stack, shards, options, cwd, gate, status):
        copies = [f'cp {shlex.quote(str(it))} "$COMMTRACE_DIR/$COMMTRACE_OWNER-{it.name}"' for it in shards]
        script = "; ".join([*copies, "echo $$", 'until [ -e "$0" ]; do sleep 0.05; done', f"exit {status}"])
        command = ["commtrace", "record", *options, "--", "sh", "-c", script, gate]
        self.running, self.gate = stack.enter_context(started(command, cwd=cwd)), gate
        self.process = self.running.process
        self.job = int(self.running.until(lambda: self.running.result().stdout))

    @property
    def said(self):
        return self.running.result().stderr

    def end(self):
        self.gate.touch()
        return self


@pytest.fixture
def node(tmp_path, out):
    nodes = []
    with contextlib.ExitStack() as stack:

        def start(*shards, options=(), cwd=out, status=0):
            nodes.append(Node(stack, shards, options, cwd, tmp_path / f"gate{len(nodes)}", status))
            return nodes[-1]

        yield start
        for each in nodes:
            each.end()


@pytest.mark.parametrize("options", [[], ["--force"], ["--dir", "../shards"]])
def test_each_command_has_its_own_jobs_status(node, worlds, out, options):
    if "--force" in options:
        (out / "trace.msgpack").write_text("earlier")
    nodes = [node(shard, options=options, status=7 * rank) for rank, shard in enumerate(worlds[2])]
    without_ranks = node(options=options)
    assert finish(*(each.end() for each in nodes)) == [0, 7]
    assert finish(without_ranks.end()) == [0]
    assert (os.listdir(out), all_reduces(out / "trace.msgpack")) == (["trace.msgpack"], [2, 2])
    assert len(list(out.glob("../shards/*"))) == 2 * ("--dir" in options)


def test_the_empty_trace_of_a_node_without_ranks_gives_way(node, worlds, out):
    nodes = [node(shard) for shard in worlds[2]]
    assert finish(node().end()) == [0]
    assert finish(*(each.end() for each in nodes)) == [0, 0]
    assert (os.listdir(out), all_reduces(out / "trace.msgpack")) == (["trace.msgpack"], [2, 2])


def test_a_node_that_leaves_is_replaced_by_one_that_comes_late(node, worlds, out):
    staying, leaving = node(worlds[1][0]), node(worlds[1][1], status=1).end()
    leaving.running.until(lambda: list(out.glob("*/commands/*.ended")))
    leaving.process.terminate()  # so that it does not wait for the other
    assert (finish(leaving), all_reduces(out / "trace.msgpack")) == ([1], [1, 1])
    assert "will write the trace again" in leaving.said

    late = node(worlds[2][1])
    (first,) = out.glob(f"{SHARDS}/*-rank0-*")
    first.with_name(f"{first.name.split('-')[0]}-{worlds[2][0].name}").write_bytes(worlds[2][0].read_bytes())
    assert finish(staying.end(), late.end()) == [0, 0]
    traces = {path.name: all_reduces(path) for path in out.iterdir()}
    assert traces == {"trace.world1.msgpack": [1, 1], "trace.msgpack": [2, 2]}


def test_the_shards_of_a_killed_command_are_in_the_trace(node, worlds, out):
    survivor, killed = (node(shard) for shard in worlds[2])
    killed.running.kill()
    assert finish(survivor.end()) == [0]
    assert (os.listdir(out), all_reduces(out / "trace.msgpack")) == (["trace.msgpack"], [2, 2])


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_two_jobs_with_one_output_are_neither_mixed_nor_lost(node, worlds, out, options):
    jobs = [[node(shard, options=options) for shard in worlds[steps]] for steps in (1, 2)]
    for nodes in jobs:
        assert finish(*(each.end() for each in nodes)) == [0, 0]
    traces = {path.name: all_reduces(path) for path in out.iterdir()}
    assert traces == {"trace.msgpack": [1, 1], "trace-2.msgpack": [2, 2]}
    assert "these go to trace-2.msgpack" in jobs[1][0].said + jobs[1][1].said


def test_what_a_killed_run_left_is_kept_and_holds_up_no_other(node, worlds, out):
    node(*worlds[1]).running.kill()
    (marker,) = out.glob(f"{SHARDS}/commands/*")
    marker.with_name("writer").write_text(marker.stem)
    for path in marker.parent.iterdir():
        os.utime(path, (0, 0))
    (out / SHARDS / f"{marker.stem}-torn-rank0-pid1.shard").write_text("torn")
    left = set(out.glob(f"{SHARDS}/*.shard"))

    (out / "trace.msgpack").write_text("earlier")
    assert "--force" in run(["commtrace", "record", "--", "true"], cwd=out, status=1).stderr
    again = node(*worlds[2], options=["--force"]).end()
    assert (finish(again), "warning" in again.said) == ([0], False), again.said
    assert (all_reduces(out / "trace.msgpack"), set((out / SHARDS).iterdir())) == ([2, 2], left)


def test_nodes_that_share_no_folder_keep_their_shards_and_say_how_to_join_them(node, worlds, tmp_path, out):
    for rank, shard in enumerate(worlds[2]):
        (own := tmp_path / f"node{rank}").mkdir()
        alone = node(shard, cwd=own).end()
        assert finish(alone) == [0]
        assert f"no shard of rank(s) {1 - rank}, so the others are kept in {own / SHARDS}" in alone.said
        assert "commtrace merge" in alone.said
        run(["cp", "-r", own / SHARDS, out])
    run(["commtrace", "merge", out / SHARDS, "-o", out / "joined.msgpack"])
    assert all_reduces(out / "joined.msgpack") == [2, 2]


def test_nodes_that_share_only_the_output_give_one_trace(node, worlds, tmp_path, out):
    nodes = [node(shard, options=["--dir", tmp_path / f"local{rank}"]) for rank, shard in enumerate(worlds[2])]
    assert finish(*(each.end() for each in nodes)) == [0, 0]
    assert (os.listdir(out), all_reduces(out / "trace.msgpack")) == (["trace.msgpack"], [2, 2])
    assert len(list(tmp_path.glob("local*/*.shard"))) == 2


def test_a_shard_that_is_in_no_trace_is_kept(node, worlds, tmp_path, out):
    (unreadable := tmp_path / "other-rank0-pid1.shard").write_text("no header")
    command = node(*worlds[2], unreadable)
    (out / SHARDS / "notes.txt").write_text("the job's own")
    assert finish(command.end()) == [0]
    assert "was left out" in command.said
    assert sorted(path.read_text() for path in (out / SHARDS).iterdir()) == ["no header", "the job's own"]


def test_ranks_that_outlive_the_command_keep_their_shards(out, tmp_path):
    script = '"$@" > "$0" & until [ "$(grep -c "^[0-9]" "$0")" = 2 ]; do sleep 0.1; done; echo $!'
    job = forked("long_run.py", STEPS, "--then", "pause", ranks=2)
    result = run(["commtrace", "record", "--", "sh", "-c", script, tmp_path / "pids", *job], cwd=out)
    try:
        assert "outlived the command" in result.stderr
        assert [rank.end.state for rank in commtrace.load(out / SHARDS).ranks] == ["running"] * 2
    finally:
        for pid in (tmp_path / "pids").read_text().replace("child", "").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
