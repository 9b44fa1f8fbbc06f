"""Each verdict of `check`, on traces that are written by hand."""

import pytest

from diagnoses import check, verdicts
from programs import Program
from support import run

SECOND = 10**9


def ended(program, state, ranks=None, **fields):
    for rank in program.ranks if ranks is None else ranks:
        program.add("end", rank=rank, state=state, **fields)


def first(program, folder):
    return check(program.save(folder))["findings"][0]


def text(program, folder, *options, status=3):
    return " ".join(run(["commtrace", "check", program.save(folder), *options], status=status).stdout.split())


def exchange(program, rank, *calls, **fields):
    for kind, peer in calls:
        program.wait(rank, program.op(rank, kind, 4, peer=peer, **fields))


class TestDisagreement:
    def test_a_skip_is_found_by_sizes_where_there_are_no_sites(self, tmp_path):
        program = Program(3)
        for rank in program.ranks:
            for count in (1, 2, 3, 4) if rank != 1 else (1, 3, 4):
                program.op(rank, "all_reduce", count)
        finding = first(program, tmp_path)
        assert (finding["kind"], finding["culprits"], finding["key"]) == ("missing_op", [1], [2, False, 0])

    @pytest.mark.parametrize("ahead", ["a", "b"])
    def test_the_earlier_of_two_faults_comes_first_whatever_the_hosts_clocks(self, tmp_path, ahead):
        program = Program(6)
        groups = {"a": program.group([0, 1, 2]), "b": program.group([3, 4, 5])}
        for rank, host in enumerate("aaabbb"):
            start = 100 * SECOND * (host == ahead)
            program.add("process", rank=rank, host=host)
            key = program.op(rank, "all_reduce", 4, t_ns=start + SECOND)
            program.add("done", rank=rank, key=key, done_ns=start + SECOND + 2000, duration_ns=1000)
            t_ns, count = start + SECOND * {"a": 3, "b": 2}[host], 8 + (rank % 3 == 1)
            program.op(rank, "all_reduce", count, group=groups[host], t_ns=t_ns, site=f"{host}.py:1")
        assert verdicts(program.save(tmp_path)) == [("size_mismatch", "error", [4]), ("size_mismatch", "error", [1])]

    def test_among_equal_ops_a_skip_is_found_by_its_step(self, tmp_path):
        program = Program(3)
        for step in range(8):
            for rank in program.ranks:
                if (rank, step) != (2, 4):
                    program.op(rank, "all_reduce", 4, site="train.py:9")
                program.add("step", rank=rank)
        assert first(program, tmp_path)["key"] == [5, False, 0]

    def test_ranks_that_skip_in_different_steps_are_both_found(self, tmp_path):
        program = Program(6)
        for step in range(6):
            for rank in program.ranks:
                program.op(rank, "all_reduce", 4, site="train.py:1")
                if (rank, step) not in ((1, 1), (4, 3)):
                    program.op(rank, "all_gather", 4, 24, site="train.py:2")
        assert verdicts(program.save(tmp_path)) == [("missing_op", "error", [1, 4])]

    @pytest.mark.parametrize("skipped", [1, 65, 300])
    def test_a_skip_of_any_length_is_found_by_the_ranks_own_past(self, tmp_path, skipped):
        program = Program(4)
        for rank in program.ranks:
            places = [at % 400 for at in range(1600) if not (rank == 2 and 900 <= at < 900 + skipped)]
            for place in places[:1200]:
                program.op(rank, "all_reduce", 8 + place, site=f"train.py:{place + 1}")
        ended(program, "stalled")
        finding = first(program, tmp_path)
        assert (finding["kind"], finding["culprits"], finding["site"]) == ("missing_op", [2], "train.py:101")

    def test_a_majority_that_leaves_its_pattern_is_blamed_and_the_other_story_is_told(self, tmp_path):
        program = Program(4)
        for step in range(6):
            for rank in program.ranks:
                if rank == 0 or step < 5:
                    program.op(rank, "all_reduce", 4, site="train.py:1")
                if rank > 0 or step < 5:
                    program.op(rank, "all_gather", 4, 16, site="train.py:2")
        ended(program, "stalled")
        finding = first(program, tmp_path)
        assert (finding["culprits"], finding["site"], finding["confidence"]) == ([1, 2, 3], "train.py:1", "suspected")
        assert "rank 0 did not make it" in " ".join(finding["details"])

    def test_a_first_step_that_is_one_op_behind_has_added_the_op_where_the_lines_crossed(self, tmp_path):
        program = Program(3)
        for rank in program.ranks:
            for line, count in [(9, 4), (1, 4)] if rank == 1 else [(1, 4), (2, 8)]:
                program.op(rank, "all_reduce", count, site=f"train.py:{line}")
        ended(program, "stalled")
        finding = first(program, tmp_path)
        assert (finding["kind"], finding["culprits"], finding["site"]) == ("extra_op", [1], "train.py:9")

    def test_the_site_is_where_the_stacks_part(self, tmp_path):
        program = Program(3)
        for rank in program.ranks:
            for line in (10, 11):
                frames = [{"file": "comm.py", "line": 5}, {"file": "train.py", "line": line}]
                program.add("stack", rank=rank, id=line, frames=frames)
            for line in (10, 11, 10, 11) if rank else (10, 10, 11):
                program.op(rank, "all_reduce", 4, stack=line)
        finding = first(program, tmp_path)
        assert (finding["kind"], finding["culprits"], finding["site"]) == ("missing_op", [0], "train.py:11")

    def test_without_a_majority_all_sides_are_named(self, tmp_path):
        program = Program(4)
        for rank in program.ranks:
            program.op(rank, "all_reduce", 4, dtype="float16" if rank < 2 else "bfloat16")
        finding = first(program, tmp_path)
        assert (finding["kind"], finding["culprits"]) == ("dtype_mismatch", [0, 1, 2, 3])
        assert "no majority" in finding["message"]

    @pytest.mark.parametrize(("count", "kind"), [(2, "missing_op"), (4, "extra_op")])
    def test_other_pairs_break_the_tie_in_a_pair(self, tmp_path, count, kind):
        program = Program(6)
        for pair in ([0, 1], [2, 3], [4, 5]):
            group = program.group(pair)
            for rank in pair:
                for _ in range(count if rank == 3 else 3):
                    program.op(rank, "all_reduce", 4, group=group)
        assert verdicts(program.save(tmp_path)) == [(kind, "error", [3])]

    def test_a_rank_whose_splits_fit_nobody_is_blamed_alone(self, tmp_path):
        program = Program(4)
        for rank in program.ranks:
            splits = [1, 1, 2, 1] if rank == 2 else [2] * 4
            program.op(rank, "all_to_all", sum(splits), 8, in_splits=splits, out_splits=[2] * 4)
        assert verdicts(program.save(tmp_path)) == [("size_mismatch", "error", [2])]

    def test_an_input_that_does_not_fit_its_own_output(self, tmp_path):
        program = Program(3)
        for rank in program.ranks:
            program.op(rank, "all_gather", 2 if rank == 1 else 4, 12)
        assert verdicts(program.save(tmp_path)) == [("size_mismatch", "error", [1])]

    def test_an_op_on_a_group_without_the_rank(self, tmp_path):
        program = Program(3)
        program.everywhere("all_reduce", 4, group=program.group([0, 1]))
        assert verdicts(program.save(tmp_path)) == [("group_mismatch", "error", [2])]

    def test_agreeing_ranks_share_a_column(self, tmp_path):
        program = Program(1024)
        for rank in program.ranks:
            program.op(rank, "all_reduce", 5 if rank == 7 else 4)
        assert "rank 7 ranks 0-6, 8-1023 > all_reduce(5 float32)" in text(program, tmp_path)


class TestDeadlock:
    def test_a_cycle_is_printed_as_one(self, tmp_path):
        program = Program(4)
        for rank in range(3):
            exchange(program, rank, ("recv", (rank + 1) % 3), ("send", (rank - 1) % 3))
        program.everywhere("barrier")
        assert verdicts(program.save(tmp_path)) == [("p2p_cycle", "error", [0, 1, 2])]
        assert "rank 0 -> rank 1 -> rank 2 -> rank 0" in text(program, tmp_path)

    def test_two_receives_and_no_send_are_a_cycle(self, tmp_path):
        program = Program(2)
        for rank in program.ranks:
            exchange(program, rank, ("recv", 1 - rank))
        assert verdicts(program.save(tmp_path)) == [("p2p_cycle", "error", [0, 1])]

    def test_groups_ordered_in_a_ring(self, tmp_path):
        program = Program(3)
        groups = [program.group([rank, (rank + 1) % 3]) for rank in program.ranks]
        for rank in program.ranks:
            program.op(rank, "all_reduce", 4, group=groups[rank])
            program.op(rank, "all_reduce", 4, group=groups[rank - 1])
        assert verdicts(program.save(tmp_path)) == [("group_order", "error", [0, 1, 2])]

    @pytest.mark.parametrize(("init", "expected"), [("lazy", [("lazy_init", "error", [0, 1])]), ("eager", [])])
    def test_a_message_that_is_batched_at_one_end(self, tmp_path, init, expected):
        program = Program(2, init=init)
        program.everywhere("barrier")
        exchange(program, 0, ("send", 1), member=0)
        exchange(program, 1, ("recv", 0))
        assert verdicts(program.save(tmp_path)) == expected

    @pytest.mark.parametrize(
        ("state", "expected"), [("finished", ("p2p_cycle", "warning", [0, 1])), ("died", ("rank_died", "error", [1]))]
    )
    def test_sends_that_a_buffer_let_pass_hide_nothing(self, tmp_path, state, expected):
        program = Program(2, backend="gloo")
        for rank in program.ranks:
            for kind in ("send", "recv"):
                exchange(program, rank, (kind, 1 - rank))
                program.add("return", rank=rank)
        ended(program, state, [1])
        assert verdicts(program.save(tmp_path)) == [expected]


class TestEndings:
    @pytest.fixture
    def program(self):
        """Ranks 0 and 1 are in a second all-reduce, to which rank 2 has not come."""
        program = Program(3)
        program.everywhere("all_reduce", 4, t_ns=0)
        for rank in (0, 1):
            program.op(rank, "all_reduce", 4, t_ns=SECOND)
        for rank in program.ranks:
            program.add("process", rank=rank, host=f"node{rank}")
        return program

    def test_a_death_comes_with_its_traceback_host_and_gpu(self, program, tmp_path):
        program.add("device", rank=2, kind="cuda", index=5)
        ended(program, "died", [2], exception="ValueError: bad", traceback=[{"file": "data.py", "line": 3}])
        ended(program, "died", [0, 1], signal=15)
        assert verdicts(program.save(tmp_path)) == [("rank_died", "error", [2])]
        assert "ValueError: bad. It was raised at data.py:3" in text(program, tmp_path)
        assert "node2, GPU 5" in text(program, tmp_path)

    @pytest.mark.parametrize(
        ("end", "fault_in", "hosts"),
        [
            ({"exception": "KeyError: label"}, "code", ""),
            ({"exception": "RuntimeError: CUDA error: uncorrectable ECC error encountered"}, "host", "node2"),
            ({"signal": 11}, "unknown", "node2"),
        ],
    )
    def test_a_host_is_listed_only_if_it_may_be_at_fault(self, program, tmp_path, end, fault_in, hosts):
        ended(program, "died", [2], **end)
        ended(program, "died", [0, 1], signal=15)
        assert (first(program, tmp_path)["fault_in"], text(program, tmp_path, "--hosts")) == (fault_in, hosts)

    def test_ranks_that_a_watchdog_aborts_are_not_the_culprits(self, program, tmp_path):
        ended(program, "died", [0, 1], signal=6, t_ns=600 * SECOND)
        ended(program, "died", [2], signal=15, t_ns=601 * SECOND)
        assert verdicts(program.save(tmp_path)) == [("rank_stalled", "error", [2])]

    @pytest.mark.parametrize("signal", [2, 9, 15])
    @pytest.mark.parametrize(
        ("seconds", "expected"), [(2, ("interrupted", "warning", [])), (900, ("rank_stalled", "error", [2]))]
    )
    def test_a_job_that_is_stopped_as_a_whole(self, program, tmp_path, signal, seconds, expected):
        ended(program, "died", signal=signal, t_ns=seconds * SECOND)
        assert verdicts(program.save(tmp_path)) == [expected]

    @pytest.mark.parametrize(("state", "kind"), [("stalled", "rank_stalled"), ("died", "rank_died")])
    def test_a_trace_that_gives_only_the_culprits_end(self, program, tmp_path, state, kind):
        ended(program, state, [2], signal=15)
        assert verdicts(program.save(tmp_path)) == [(kind, "error", [2])]

    def test_an_unknown_rank_is_never_taken_for_dead(self, program, tmp_path):
        ended(program, "stalled", [0, 1])
        ended(program, "unknown", [2], reason="its shard is missing")
        diagnosis = check(program.save(tmp_path))
        assert verdicts(program.save(tmp_path)) == [("unexplained_hang", "error", [])]
        assert (diagnosis["unknown_ranks"], len(diagnosis["notes"])) == ([2], 1)

    def test_a_rank_that_keeps_busy_on_another_group(self, program, tmp_path):
        program.op(2, "barrier", group=program.group([2]), t_ns=59 * SECOND)
        ended(program, "stalled", [0, 1], t_ns=60 * SECOND)
        ended(program, "running", [2], t_ns=60 * SECOND)
        assert verdicts(program.save(tmp_path)) == [("missing_op", "error", [2])]

    def test_a_rank_that_is_frozen_inside_an_op(self, program, tmp_path):
        program.add("run", world_size=3, origin="recorded")
        program.op(2, "all_reduce", 4, t_ns=SECOND)
        for rank in program.ranks:
            program.add("device", rank=rank, kind="cuda", tracks_completion=True)
        ended(program, "stalled", [0, 1], t_ns=60 * SECOND, heartbeat_ns=60 * SECOND)
        ended(program, "running", [2], t_ns=60 * SECOND, heartbeat_ns=SECOND)
        assert verdicts(program.save(tmp_path)) == [("rank_stalled", "error", [2])]

    def test_a_short_wait_in_a_live_job_is_no_hang(self, program, tmp_path):
        program.add("run", world_size=3, origin="recorded")
        ended(program, "stalled", [0, 1], t_ns=3 * SECOND)
        ended(program, "running", [2], t_ns=3 * SECOND)
        assert verdicts(program.save(tmp_path)) == [("interrupted", "warning", [])]

    def test_waiting_on_an_idle_group_is_no_hang(self, program, tmp_path):
        program.lines[0]["idle"] = True
        ended(program, "stalled")
        assert verdicts(program.save(tmp_path)) == [("interrupted", "warning", [])]

    def test_a_hang_of_ranks_that_agree_names_the_op_that_stuck_first(self, tmp_path):
        program = Program(3)
        other = program.group([0, 1, 2])
        for rank in program.ranks:
            program.add("device", rank=rank, kind="cuda", tracks_completion=True)
            keys = [program.op(rank, "all_reduce", 4, group=group) for group in (0, other, 0)]
            for key in keys[: 1 if rank == 1 else 2]:
                program.add("done", rank=rank, key=key)
        ended(program, "stalled")
        assert verdicts(program.save(tmp_path)) == [("unexplained_hang", "error", [1])]
        assert first(program, tmp_path)["key"] == [1, False, other]

    def test_the_same_where_the_trace_has_no_completions(self, tmp_path):
        program = Program(2)
        program.everywhere("all_reduce", 4)
        ended(program, "stalled")
        assert verdicts(program.save(tmp_path)) == [("unexplained_hang", "error", [0, 1])]


class TestHazards:
    @pytest.mark.parametrize(("address", "warns"), [(1008, True), (1016, False)])
    def test_a_buffer_that_another_group_owns(self, tmp_path, address, warns):
        program = Program(2)
        other = program.group([0, 1])
        for rank in program.ranks:
            key = program.op(rank, "all_reduce", 4, in_addr=1000, is_async=True)
            program.op(rank, "all_reduce", 4, in_addr=address, group=other)
            program.wait(rank, key)
        assert verdicts(program.save(tmp_path)) == [("unordered_groups", "warning", [0, 1])] * warns

    def test_two_groups_chained_in_a_graph_matter_on_rocm_only(self, tmp_path):
        program = Program(2)
        other = program.group([0, 1])
        for rank in program.ranks:
            program.add("graph_capture", rank=rank, graph=1)
            for group in (0, other):
                program.op(rank, "all_reduce", 4, group=group, graph=1)
            program.add("graph_launch", rank=rank, graph=1)
        expected = [("chained_graph_groups", "warning", [0, 1])]
        assert verdicts(program.save(tmp_path)) == []
        assert verdicts(program.save(tmp_path), "--platform", "rocm") == expected
        for rank in program.ranks:
            program.add("process", rank=rank, versions={"rocm": "7.0"})
        assert verdicts(program.save(tmp_path)) == expected

    def test_tags_that_nccl_would_ignore(self, tmp_path):
        program = Program(2, backend="gloo")
        for rank, kind, tags in ((0, "send", (1, 2)), (1, "recv", (2, 1))):
            for key in [program.op(rank, kind, 4, peer=1 - rank, tag=tag) for tag in tags]:
                program.wait(rank, key)
        assert verdicts(program.save(tmp_path)) == [("p2p_cycle", "warning", [0, 1])]

    @pytest.mark.parametrize(
        ("percent", "steps", "warns"), [(30, 20, True), (10, 20, False), (30, 15, False), (500, 20, False)]
    )
    def test_a_straggler_is_late_by_enough_and_often_enough(self, tmp_path, percent, steps, warns):
        program = Program(4)
        for step in range(20):
            for rank in program.ranks:
                delay = percent * SECOND // 100 if rank == 2 and step < steps else 0
                program.op(rank, "all_reduce", 4, t_ns=step * SECOND + delay)
                program.add("step", rank=rank, t_ns=(step + 1) * SECOND)
        assert verdicts(program.save(tmp_path)) == [("straggler", "warning", [2])] * warns


class TestWhatIsNotKnown:
    def test_an_empty_trace_is_not_called_healthy(self, tmp_path):
        assert "holds no ops" in text(Program(2), tmp_path, status=1)

    def test_unmatched_waits_and_strange_ops_are_noted(self, tmp_path):
        program = Program(2)
        program.everywhere("custom", name="fused")
        program.wait(1, [9, False, 0])
        report = text(program, tmp_path, status=0)
        assert "rank 1: 1 unmatched wait" in report
        assert "2 op(s) could not be checked in full" in report

    def test_text_from_a_trace_cannot_steer_the_terminal(self, tmp_path):
        program = Program(3)
        for rank in program.ranks:
            program.add("process", rank=rank, host="\x1b[2Jnode")
            program.op(rank, "all_reduce", 4, site="\x1b[31mtrain.py:1")
        ended(program, "died", [1], signal=11)
        ended(program, "died", [0, 2], signal=15)
        for options in ([], ["--hosts"]):
            assert "\\u{1b}" in text(program, tmp_path, *options)
            assert "\x1b" not in text(program, tmp_path, *options)


@pytest.mark.parametrize(("settings", "status"), [({}, 3), ({"NCCL_CUMEM_ENABLE": "0"}, 0)])
def test_a_first_collective_blocks_no_host_if_nccl_connects_at_creation(tmp_path, settings, status):
    program = Program(2, init="eager")
    program.group([0, 1], init="eager")
    for rank in program.ranks:
        program.add("process", rank=rank, settings=settings)
        keys = [program.op(rank, "all_reduce", 64, group=group, is_async=True) for group in (rank, 1 - rank)]
        for key in sorted(keys):
            program.wait(rank, key)
    run(["commtrace", "merge", program.save(tmp_path), "--redact", "-o", tmp_path / "redacted"])
    for trace in (program.save(tmp_path), tmp_path / "redacted"):
        run(["commtrace", "check", trace], status=status)
