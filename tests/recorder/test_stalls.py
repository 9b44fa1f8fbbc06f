"""What the shards of a job say while it hangs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

import commtrace
from commtrace import RankTrace
from support import Running, python, started, torchrun
from traces import header, load_if_there, open_calls, site_of

PATIENCE_S = 120


@dataclass
class Hung:
    folder: Path
    job: Running

    def stalled(self, name: str, rank: int) -> RankTrace:
        """The rank, once its last record is of a stall."""

        def found() -> RankTrace | None:
            trace = load_if_there(self.folder / name)
            events = [it["event"] for it in trace.ranks[rank].records if it["event"] != "host_span"] if trace else []
            return trace.ranks[rank] if events[-2:-1] == ["stall"] else None

        return self.job.until(found, PATIENCE_S)

    def stuck(self, name: str, rank: int) -> RankTrace:
        """The rank, once it has made its last call and says that it is stuck."""
        self.job.until(lambda: list((self.folder / name).glob(f"*-rank{rank}-*")), PATIENCE_S)
        self.outlast_grace(name, rank)
        self.job.until(lambda: self.is_stuck(name, rank), PATIENCE_S)
        return commtrace.load(self.folder / name).ranks[rank]

    def is_stuck(self, name: str, rank: int) -> bool:
        return header(self.folder / name, rank)["stuck_since_ns"] != 0

    def outlast_grace(self, name: str, rank: int) -> None:
        """Wait until the rank's monitor has had time to see whatever there is to see."""
        self.job.until(lambda: header(self.folder / name, rank)["heartbeat_ns"], PATIENCE_S)
        until_ns = header(self.folder / name, rank)["heartbeat_ns"] + 1_500_000_000
        self.job.until(lambda: header(self.folder / name, rank)["heartbeat_ns"] > until_ns, PATIENCE_S)


@pytest.fixture(scope="module")
def hung(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Hung]:
    folder = tmp_path_factory.mktemp("stalls")
    with started(
        python("stalls.py", folder), {"COMMTRACE_HANG_TIMEOUT": 3, "COMMTRACE_IDLE_GROUPS": "requests"}
    ) as job:
        yield Hung(folder, job)


def places(rank: RankTrace) -> dict[str, tuple[str, str]]:
    """Each thread's innermost frame of the job's own, at the last stall."""
    threads = rank.events("stall")[-1]["threads"]
    frames = {it.get("name"): next((f for f in it["frames"] if not f.get("internal")), None) for it in threads}
    return {name: (f"{Path(it['file']).name}:{it['line']}", it["function"]) for name, it in frames.items() if it}


def test_a_rank_that_stalls_outside_communication_saves_every_thread(hung: Hung) -> None:
    culprit = hung.stalled("asleep", 1)
    assert places(culprit) == {
        "MainThread": (site_of("stalls.py", "# asleep"), "asleep"),
        "loader": (site_of("stalls.py", "# the loader"), "load_données"),
    }
    assert (culprit.end.state, hung.is_stuck("asleep", 1)) == ("stalled", False)
    assert open_calls(hung.stuck("asleep", 0)) == ["wait"]


def test_a_stall_that_does_not_change_is_saved_once(hung: Hung) -> None:
    saved = len(hung.stalled("asleep", 1).events("stall"))
    hung.outlast_grace("asleep", 1)
    assert len(hung.stalled("asleep", 1).events("stall")) == saved


def test_a_rank_that_holds_the_gil_saves_its_stack(hung: Hung) -> None:
    site = site_of("stalls.py", "# holding the GIL")
    assert places(hung.stalled("holding_the_gil", 1)) == {"MainThread": (site, "holding_the_gil")}


def test_ddps_wait_is_written_before_it_is_entered(hung: Hung) -> None:
    hung.job.until(lambda: hung.stalled("in_backward", 0).waits[-1:], PATIENCE_S)
    rank = hung.stuck("in_backward", 0)
    assert (open_calls(rank), rank.waits[-1].by_future, rank.waits[-1].key) == (["wait"], True, rank.ops[-1].key)


def test_progress_on_one_group_does_not_hide_another_that_is_stuck(hung: Hung) -> None:
    hung.stuck("beside_a_busy_group", 0)
    before = header(hung.folder / "beside_a_busy_group", 0)
    hung.outlast_grace("beside_a_busy_group", 0)
    after = header(hung.folder / "beside_a_busy_group", 0)
    assert after["progress"] > before["progress"]
    assert after["stuck_since_ns"] == before["stuck_since_ns"]


@pytest.mark.parametrize("name", ["idle_by_description", "idle_by_call"])
def test_a_wait_on_an_idle_group_is_no_hang(hung: Hung, name: str) -> None:
    hung.stalled(name, 1)
    hung.outlast_grace(name, 0)
    trace = commtrace.load(hung.folder / name)
    assert [group.idle for group in trace.groups.values()] == [False, True]
    assert (open_calls(trace.ranks[0]), hung.is_stuck(name, 0), trace.ranks[0].end.state) == (
        ["wait"],
        False,
        "running",
    )


def test_an_op_that_nobody_waits_for_is_not_stuck(hung: Hung) -> None:
    hung.job.until(lambda: hung.stalled("not_waiting", 0).ops, PATIENCE_S)
    hung.outlast_grace("not_waiting", 0)
    assert not hung.is_stuck("not_waiting", 0)


def test_a_groups_creation_can_be_stuck(hung: Hung) -> None:
    hung.stalled("in_new_group", 1)
    rank = hung.stuck("in_new_group", 0)
    assert (open_calls(rank), len(rank.events("new_group"))) == (["new_group"], 2)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_comes_leaves_the_others_shards(hung: Hung, rank: int) -> None:
    assert open_calls(hung.stuck("in_init", rank)) == ["new_group"]
    assert commtrace.load(hung.folder / "in_init").ranks[2].end.reason == "its shard is missing"


def test_a_killed_rank_has_a_witness(hung: Hung) -> None:
    hung.stalled("killed", 0)
    hung.job.until(lambda: header(hung.folder / "killed", 1)["gone_ns"], PATIENCE_S)
    victim = commtrace.load(hung.folder / "killed").ranks[1]
    assert (victim.end.state, [op.kind for op in victim.ops]) == ("died", ["barrier"])


@pytest.mark.gpu
@pytest.mark.parametrize("timing", ["on", "off"])
def test_on_a_gpu_ops_that_were_only_enqueued_are_not_done(tmp_path: Path, timing: str) -> None:
    env = {"COMMTRACE_DIR": tmp_path / "job", "COMMTRACE_HANG_TIMEOUT": 6, "COMMTRACE_TIMING": timing}
    with started(torchrun("faults.py", "group_order", "--backend=nccl"), env) as job:
        hung = Hung(tmp_path, job)
        for rank in range(4):
            job.until(lambda rank=rank: hung.stalled("job", rank).ops[3:], PATIENCE_S)
            found = hung.stuck("job", rank)
            assert [tuple(done["key"]) for done in found.events("done")] == [op.key for op in found.ops[:2]]
            assert open_calls(found) == ["host_sync"]
