"""The call sites of real DeepSpeed, Accelerate and Megatron."""

import importlib.util
import re

import pytest

from programs import show
from support import JOBS, run, torchrun

pytestmark = pytest.mark.long

# A name in braces stands for the line of wrapped.py with that comment.
SITES = {
    "deepspeed": {
        ("broadcast", "{initialize} (deepspeed: _broadcast_model)"),
        ("all_reduce", "{engine.backward} (deepspeed: allreduce_bucket)"),
        ("all_reduce", "{engine.step} (deepspeed: get_grad_norm_direct)"),
        ("all_gather", "{engine.step} (deepspeed: all_gather_into_tensor_dp_groups)"),
    },
    "accelerate": {
        ("broadcast", "{prepare} (accelerate: prepare_model)"),
        ("all_reduce", "{accelerator.backward} (accelerate: backward)"),
        ("all_gather", "{gather} (accelerate: gather)"),
        ("all_reduce", "{helper} (accelerate: reduce, called from {first caller})"),
        ("all_reduce", "{helper} (accelerate: reduce, called from {second caller})"),
        ("barrier", "{everyone} (accelerate: wait_for_everyone)"),
    },
    "megatron": {
        ("all_reduce", "{row} (megatron: reduce_from_tensor_model_parallel_region)"),
        ("all_reduce", "{loss} (megatron: vocab_parallel_cross_entropy)"),
        # The recorder gives an op in a backward pass the stack of `backward()`, which the job calls itself.
        ("all_reduce", "{loss.backward}"),
    },
}


def named(site):
    """With comments in place of lines, and without the library's own line, which moves with each release."""
    lines = (JOBS / "wrapped.py").read_text().splitlines()
    site = re.sub(r"wrapped\.py:(\d+)", lambda it: "{" + lines[int(it[1]) - 1].partition("# ")[2] + "}", site)
    return re.sub(r" at \w+\.py:\d+", "", site)


@pytest.mark.parametrize("library", SITES)
def test_every_op_is_at_a_line_of_the_jobs(tmp_path, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}, of the dependency group `frameworks`")
    trace = tmp_path / "trace.msgpack"
    env = {"DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": tmp_path}
    run(
        ["commtrace", "record", "-o", trace, "--", *torchrun("wrapped.py", library, ranks=2)],
        env,
        cwd=JOBS,
        timeout=900,
    )
    ops = show(trace, "--by-op")["op_times"]
    assert all(op["site"].startswith("wrapped.py:") for op in ops)
    assert {(op["kind"], named(op.get("site_text", op["site"]))) for op in ops} >= SITES[library]
