"""What a stack is shown as. tests/frameworks has the same of real libraries."""

import re

import pytest

from diagnoses import check
from importing.written import dumps, save
from programs import Program, records, show
from runs import Call, compare, steady
from support import run

PACKAGES = "/venv/lib/python3.12/site-packages"
# Frames are "file line function", innermost first, and `~` is where packages are installed.
TORCH = ["~/torch/distributed/distributed_c10d.py 3000 all_reduce", "~/torch/distributed/c10d_logger.py 83 wrapper"]
TRAIN = ["/job/train.py 41 step", "/job/train.py 90 <module>"]
RUNPY = ["<frozen runpy> 88 _run_code"]


def zero(root="~", function="allreduce_bucket", line=1600):
    return [
        f"{root}/deepspeed/comm/torch.py 160 all_reduce",
        f"{root}/deepspeed/comm/comm.py 118 log_wrapper",
        f"{root}/deepspeed/runtime/zero/stage_1_and_2.py {line} {function}",
        f"{root}/deepspeed/runtime/engine.py 2200 backward",
    ]


def megatron(root):
    return [
        f"{root}/megatron/core/distributed/param_and_grad_buffer.py 400 start_grad_sync",
        f"{root}/megatron/training/training.py 700 pretrain",
        f"{root}/pretrain_gpt.py 300 <module>",
    ]


def vllm(root="~"):
    return [
        f"{root}/vllm/distributed/parallel_state.py 500 all_reduce",
        f"{root}/vllm/distributed/communication_op.py 14 tensor_model_parallel_all_reduce",
        f"{root}/vllm/model_executor/layers/linear.py 1300 forward",
        f"{root}/vllm/v1/worker/gpu_worker.py 400 execute_model",
    ]


IN_ZERO = "train.py:41 (deepspeed: allreduce_bucket)"
IN_MEGATRON = "pretrain_gpt.py:300 (megatron: start_grad_sync)"
IN_VLLM = "linear.py:1300 (vllm: tensor_model_parallel_all_reduce)"
SPAWN = ["/usr/lib/python3.12/multiprocessing/spawn.py 122 spawn_main", "<string> 1 <module>"]
STACKS = {
    "plain": (TRAIN, "train.py:41"),
    "installed": (zero() + TRAIN, IN_ZERO),
    "from Debian": (zero("/usr/lib/python3/dist-packages") + TRAIN, IN_ZERO),
    "checked out": (zero("/src/DeepSpeed") + TRAIN, IN_ZERO),
    "unheard of": (["~/wombat/sync.py 7 average", *TRAIN], "train.py:41 (wombat: average)"),
    "one module": (["~/wombat.py 7 average", *TRAIN], "train.py:41 (wombat: average)"),
    "under another library": ([*zero(), "~/transformers/trainer.py 9 train", *TRAIN], IN_ZERO),
    "called back": (["/job/hooks.py 5 on_step", *zero()[2:], *TRAIN], "hooks.py:5"),
    "its layer alone": (zero()[:2] + TRAIN, "train.py:41 (deepspeed: all_reduce)"),
    "Megatron-LM": (megatron("/src/Megatron-LM"), IN_MEGATRON),
    "a checkout with its package's name": (megatron("/src/megatron"), IN_MEGATRON),
    "a job's folder with a library's name": ([*zero(), "/home/a/deepspeed/train.py 41 <module>"], IN_ZERO),
    "a job's folder named torch": (["/home/a/torch/train.py 41 <module>"], "train.py:41"),
    "a job's folder named transformers": (["/job/models/transformers/block.py 8 forward", *TRAIN], "block.py:8"),
    "a job's folder like one of torch's": (["/home/a/torch/utils/sync.py 8 mean", *TRAIN], "sync.py:8"),
    "a checkout of torch": (
        [TORCH[0].replace("~", "/src/pytorch"), "/src/pytorch/torch/serialization.py 9 save", *TRAIN],
        "train.py:41",
    ),
    "compiled": ([f"/cache/ab/c{'a' * 51}.py 9 call", "<eval_with_key>.3 5 forward", *TRAIN], "train.py:41"),
    "python -m": ([*zero(), "~/job/train.py 41 step", "~/job/__main__.py 3 <module>", *RUNPY], IN_ZERO),
    "a console script": (
        [*zero(), "~/job/train.py 41 step", "~/click/core.py 9 main", "/venv/bin/job 8 <module>"],
        IN_ZERO,
    ),
    "a script that is the job": (["/home/a/bin/train 41 <module>"], "train:41"),
    "vllm serve": ([*vllm(), "/venv/bin/vllm 8 <module>"], IN_VLLM),
    "SGLang's server": (
        [
            "~/sglang/srt/distributed/parallel_state.py 200 inplace_all_reduce",
            "~/sglang/srt/utils/custom_op.py 180 call",
            "~/sglang/srt/distributed/communication_op.py 20 tensor_model_parallel_all_reduce",
            "~/sglang/srt/layers/linear.py 1500 forward",
            *SPAWN,
        ],
        "linear.py:1500 (sglang: tensor_model_parallel_all_reduce)",
    ),
    "a spawned worker": (vllm("/src/vllm") + SPAWN, IN_VLLM),
    "a Ray worker": ([*vllm(), "~/ray/_private/workers/default_worker.py 9 <module>"], IN_VLLM),
    "vLLM as a library": (vllm() + TRAIN, "train.py:41 (vllm: tensor_model_parallel_all_reduce)"),
    "the autograd thread": (zero()[:3], "stage_1_and_2.py:1600 (deepspeed: all_reduce)"),
    "torch alone": ([], "distributed_c10d.py:3000"),
}


def frames(stack):
    parts = (frame.replace("~", PACKAGES).rsplit(" ", 2) for frame in stack)
    return [{"file": file, "line": int(line), "function": function} for file, line, function in parts]


def text(found):
    return found.get("site_text", found["site"])


@pytest.mark.parametrize(("stack", "expected"), STACKS.values(), ids=STACKS)
def test_a_site_is_the_jobs_line_with_the_librarys_operation(tmp_path, stack, expected):
    ranks, stack = dumps(3), stack if "distributed_c10d.py" in str(stack) else TORCH + stack
    for dump in ranks:
        dump.collective(count=8 + (dump.rank == 2))
        raw = [{"filename": it["file"], "line": it["line"], "name": it["function"]} for it in frames(stack)]
        dump.entries[0]["frames"] = raw
    trace, shared = save(tmp_path / "dumps", ranks), tmp_path / "shared.msgpack"
    [finding] = check(trace)["findings"]
    assert (text(finding), finding["site"]) == (expected, expected.split()[0])
    assert {op["site"] for op in records(trace, "op")} == {finding["site"]}
    assert f"on rank 2 at {expected}\n" in run(["commtrace", "check", trace], status=3).stdout

    run(["commtrace", "export", trace, "--format", "msgpack", "--redact", "-o", shared])
    [redacted] = check(shared)["findings"]
    lines = [[it.get(field, "").partition(":")[2] for field in ("site", "library_site")] for it in (finding, redacted)]
    assert lines[0] == lines[1]
    assert not re.search("wombat|job|home|train", str([it["frames"] for it in records(shared, "stack")]))


def with_stacks(program, **stacks):
    """Gives ops the stacks that their sites name."""
    for line in program.lines:
        if "site" in line:
            line["stack"] = list(stacks).index(line.pop("site"))
    defined = [
        {"event": "stack", "rank": rank, "id": number, "frames": frames(stack)}
        for rank in program.ranks
        for number, stack in enumerate(stacks.values())
    ]
    program.lines[1:1] = defined
    return program


HELPER = "/job/utils.py 5 average"
ALIKE = {
    "loss": [HELPER, "/job/train.py 20 step", TRAIN[1]],
    "norm": ["/job/utils.py 5 <listcomp>", HELPER, "/job/train.py 30 step", TRAIN[1]],
    "bucket": zero() + TRAIN,
    "first": zero(function="has_overflow", line=10) + TRAIN,
    "second": zero(function="has_overflow", line=20) + TRAIN,
}
TOLD_APART = {
    "loss": "utils.py:5 (called from train.py:20)",
    "norm": "utils.py:5 (called from train.py:30)",
    "bucket": IN_ZERO,
    "first": "train.py:41 (deepspeed: has_overflow at stage_1_and_2.py:10)",
    "second": "train.py:41 (deepspeed: has_overflow at stage_1_and_2.py:20)",
}


def timed(folder, slow=None):
    calls = (Call(name, transfer_ms=60 if name == slow else 10) for name in ALIKE)
    return with_stacks(steady(*calls), **ALIKE).save(folder, f"{slow}.jsonl")


def test_show_tells_apart_a_helpers_callers_and_a_librarys_operations(tmp_path):
    sites = {text(it): it for it in show(timed(tmp_path))["sites"]}
    assert {name: it["ops"] for name, it in sites.items()} == dict.fromkeys(TOLD_APART.values(), 24)
    assert sites[TOLD_APART["norm"]].items() >= {"site": "utils.py:5", "callers": ["train.py:30"]}.items()
    library = {"library": "deepspeed", "operation": "allreduce_bucket", "library_site": "stage_1_and_2.py:1600"}
    assert sites[IN_ZERO].items() >= ({"site": "train.py:41"} | library).items()
    printed = run(["commtrace", "show", timed(tmp_path)]).stdout
    assert all(f"\n{site} " in printed for site in TOLD_APART.values())


@pytest.mark.parametrize("slow", ALIKE)
def test_compare_names_the_one_that_got_slower(tmp_path, slow):
    comparison = compare(timed(tmp_path), timed(tmp_path, slow), status=4)
    most = comparison["breakdown"]["by_site"][0]
    assert text(comparison["causes"][0]) == text(most) == TOLD_APART[slow]
    assert (most["of"], most["change_ms"]) == (TOLD_APART[slow].split()[0], pytest.approx(50))


@pytest.mark.parametrize("names", [("loss", "norm"), ("first", "second"), ("bucket", "first")])
def test_faults_under_one_line_are_two_findings(tmp_path, names):
    program = Program(6)
    for name, members in zip(names, ([0, 1, 2], [3, 4, 5]), strict=True):
        group = program.group(members)
        for rank in members:
            program.op(rank, "all_reduce", 8 + (rank == members[0]), group=group, site=name)
    findings = check(with_stacks(program, **ALIKE).save(tmp_path))["findings"]
    assert [(it["culprits"], text(it)) for it in findings] == [([0], TOLD_APART[names[0]]), ([3], TOLD_APART[names[1]])]


def test_a_rank_that_is_in_another_operation_of_one_line_is_told_from_the_rest(tmp_path):
    program = Program(3)
    for rank in program.ranks:
        program.op(rank, "all_reduce", 1 if rank == 1 else 8, site="first" if rank == 1 else "bucket")
    [finding] = check(with_stacks(program, **ALIKE).save(tmp_path))["findings"]
    assert (finding["culprits"], text(finding)) == ([1], TOLD_APART["first"])
    assert IN_ZERO in finding["message"]


@pytest.mark.parametrize("state", ["stalled", "died"])
def test_a_rank_that_stops_in_a_library_is_shown_at_the_jobs_line(tmp_path, state):
    program, stack = Program(2), frames(["~/deepspeed/runtime/engine.py 3000 save_checkpoint", *TRAIN])
    program.op(0, "all_reduce", 8)
    program.add("end", rank=0, state="stalled")
    if state == "stalled":
        program.add("stall", rank=1, since_ns=1, threads=[{"frames": stack, "thread": 0}])
        program.add("end", rank=1, state=state)
    else:
        program.add("end", rank=1, state=state, exception="OSError: full", traceback=stack)
    finding = check(program.save(tmp_path))["findings"][0]
    assert (finding["kind"], text(finding)) == (f"rank_{state}", "train.py:41 (deepspeed: save_checkpoint)")
