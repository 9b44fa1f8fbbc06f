"""`export --format perfetto`, read with Perfetto's own definitions of its format."""

from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent

from dashboard.runs import LATE, MIB, SITES, TRANSFER, Run
from programs import Program, show
from support import run

EXAMPLE = Path(__file__).parents[2] / "examples/fsdp-8-ranks.msgpack"


def export(trace, folder):
    """The file's slices, once it is seen to keep the rules of the format, and what the command warned of."""
    command = ["commtrace", "export", trace, "--format", "perfetto", "-o", folder / "trace.pftrace"]
    result = run(command, {"COMMTRACE_HINTS": "off"})
    parsed = Trace.FromString((folder / "trace.pftrace").read_bytes())
    size = parsed.ByteSize()
    parsed.DiscardUnknownFields()
    assert parsed.ByteSize() == size

    tracks, interned, begun, slices, latest = {}, {}, {}, [], Counter()
    for packet in parsed.packet:
        sequence, event = packet.trusted_packet_sequence_id, packet.track_event
        assert sequence > 0
        if packet.sequence_flags & TracePacket.SEQ_INCREMENTAL_STATE_CLEARED:
            data = packet.interned_data
            interned[sequence] = (
                {it.iid: it.name for it in data.event_names},
                {it.iid: it.name for it in data.debug_annotation_names},
                {it.iid: it.str.decode() for it in data.debug_annotation_string_values},
            )
        if packet.HasField("track_descriptor"):
            assert packet.track_descriptor.uuid not in {0, *tracks}
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        if not packet.HasField("track_event"):
            continue
        assert packet.sequence_flags == TracePacket.SEQ_NEEDS_INCREMENTAL_STATE
        assert packet.timestamp >= latest[sequence]
        latest[sequence] = packet.timestamp
        if event.type == TrackEvent.TYPE_SLICE_END:
            ended = begun.pop(event.track_uuid)
            ended.ns = packet.timestamp - ended.start
            continue
        (names, fields, texts), track = interned[sequence], tracks[event.track_uuid]
        facts = {
            fields[it.name_iid]: it.uint_value if it.HasField("uint_value") else texts[it.string_value_iid]
            for it in event.debug_annotations
        }
        process = tracks[track.parent_uuid].process.process_name
        place = {"process": process, "rank": int(process.split()[1]), "track": track.name, "start": packet.timestamp}
        slices.append(SimpleNamespace(name=names[event.name_iid], ns=0, facts=facts, flows=event.flow_ids, **place))
        if event.type != TrackEvent.TYPE_INSTANT:
            assert event.type == TrackEvent.TYPE_SLICE_BEGIN
            assert event.track_uuid not in begun, "two slices overlap on one track"
            begun[event.track_uuid] = slices[-1]
    assert begun == {}
    return slices, result.stderr


def test_an_op_has_its_times_its_key_and_its_call_site(tmp_path):
    slices, warnings = export(Run(late=2).save(tmp_path), tmp_path)
    assert warnings == ""
    assert {it.process for it in slices} == {f"rank {rank} on node0" for rank in range(4)}
    third = {it.rank: it for it in slices if it.name == "all_reduce" and it.facts["key"] == "(3, false, 0)"}
    assert third[2].start - third[0].start == LATE
    assert (third[0].ns, third[2].ns) == (LATE + TRANSFER["all_reduce"], TRANSFER["all_reduce"])
    facts = {"site": SITES["all_reduce"], "partners": "0-3", "bytes": 64 * MIB, "last_rank": 2, "waiting_ns": LATE}
    assert facts.items() <= third[0].facts.items()
    assert [it.name for it in slices if (it.rank, it.track) == (1, "steps")] == [f"step {n}" for n in range(12)]


def test_ops_that_overlap_get_tracks_of_their_own(tmp_path):
    slices, _ = export(Run().save(tmp_path), tmp_path)
    tracks = Counter(it.track for it in slices if (it.rank, it.name) == (0, "all_reduce"))
    assert tracks == {"group 0": 12, "group 0 (2)": 12}


def test_a_flow_joins_each_send_to_its_receive(tmp_path):
    slices, _ = export(Run().save(tmp_path), tmp_path)
    flows = defaultdict(list)
    for it in slices:
        for flow in it.flows:
            flows[flow].append((it.name, it.rank))
    pairs = Counter(map(tuple, flows.values()))
    assert pairs == {(("send", 0), ("recv", 1)): 12, (("send", 2), ("recv", 3)): 12}


def test_a_hang_shows_the_ops_that_never_completed(tmp_path):
    slices, _ = export(Run(stalls=1).save(tmp_path), tmp_path)
    stuck = {(it.rank, it.name) for it in slices if it.facts.get("state") == "never completed" and it.ns > 9e8}
    assert stuck == {(0, "all_reduce"), (1, "stands still"), (2, "all_reduce"), (3, "all_reduce")}


def test_a_recording_from_gpus_has_all_its_ops(tmp_path):
    slices, _ = export(EXAMPLE, tmp_path)
    for rank in show(EXAMPLE)["ranks"]:
        names = Counter(it.name for it in slices if it.rank == rank["rank"])
        assert {kind: names[kind] for kind in rank["ops"]} == rank["ops"]


def test_without_times_ops_stand_in_their_order(tmp_path):
    program = Program(2)
    for kind in "all_reduce", "barrier", "all_reduce":
        program.everywhere(kind)
    slices, warnings = export(program.save(tmp_path), tmp_path)
    assert "the trace has no times" in warnings
    assert [(it.name, it.start) for it in slices if it.rank == 1] == [
        ("all_reduce", 0),
        ("barrier", 1000),
        ("all_reduce", 2000),
    ]


def test_a_long_rank_keeps_every_op_with_its_own_key(tmp_path):
    program, ops = Program(2), 20_000
    for _ in range(ops):
        program.everywhere("all_reduce")
    slices, _ = export(program.save(tmp_path), tmp_path)
    keys = [it.facts["key"] for it in slices if (it.rank, it.name) == (1, "all_reduce")]
    assert keys == [f"({seq}, false, 0)" for seq in range(1, ops + 1)]
