"""Records the corpus anew, or the jobs whose ids match a pattern. The nccl ones need a GPU.

    PYTHONPATH=tests python -m corpus.record 'gloo/faults.*' [--into FOLDER]

Then read the differences that `UPDATE=1 scripts/test.sh tests/corpus` makes to the snapshots.
"""

import argparse
import fnmatch
import json
import os
import re
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from corpus.jobs import TRACES, all_jobs
from support import JOBS, python, run, started

HANG_TIMEOUT_S = 10
LIMIT_S = 120
PLACES = [
    (re.escape(str(JOBS)), "/job"),
    (r"/[^\s\"']*/(?:site|dist)-packages", "/site-packages"),
    (re.escape(sysconfig.get_path("stdlib")), "/python"),
    (r"/[^\s\"']*/torchinductor_\w+", "/torchinductor"),
    (r"GPU-[0-9a-f-]{36}", "GPU-00000000-0000-0000-0000-000000000000"),
    (rf"\b{re.escape(os.uname().nodename)}\b", "host"),
]


def neutral(line):
    """A record with nothing in it of the machine that made it."""
    for pattern, replacement in PLACES:
        line = re.sub(pattern, replacement, line)
    record = json.loads(line)
    record.get("settings", {}).pop("CUDA_VISIBLE_DEVICES", None)
    record.pop("job_id", None)
    return json.dumps(record) + "\n"


def record(job, folder):
    with tempfile.TemporaryDirectory() as name:
        shards, trace, lines = (Path(name) / file for file in ("shards", "trace.msgpack", "trace.jsonl"))
        options = ["--dir", shards, "-o", trace, "--hang-timeout", HANG_TIMEOUT_S]
        began = time.monotonic()
        with started(
            ["commtrace", "record", *options, "--", *python("forked.py", job.ranks, *job.arguments)]
        ) as running:
            status = running.process.wait(LIMIT_S)
        text = run(["commtrace", "export", trace, "--format", "jsonl", "-o", "-"]).stdout
        lines.write_text("".join(map(neutral, text.splitlines())))
        (folder / job.backend).mkdir(parents=True, exist_ok=True)
        run(["commtrace", "import", lines, "--force", "-o", folder / f"{job.id}.msgpack"])
    print(f"{job.id}: {status} after {time.monotonic() - began:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--into", type=Path, default=TRACES)
    parser.add_argument("--at-once", type=int, default=max(1, os.cpu_count() // 4))
    args = parser.parse_args()
    jobs = [job for job in all_jobs() if any(fnmatch.fnmatch(job.id, pattern) for pattern in args.patterns)]
    with ThreadPoolExecutor(args.at_once) as pool:
        outcomes = [pool.submit(record, job, args.into) for job in jobs if not job.is_timed]
    for job in filter(lambda job: job.is_timed, jobs):
        record(job, args.into)
    for outcome in outcomes:
        outcome.result()


if __name__ == "__main__":
    main()
