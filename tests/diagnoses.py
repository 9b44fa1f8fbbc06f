"""What the tests ask of `commtrace check`."""

import json
import re

from support import JOBS, python, run

FAULTS = json.loads((JOBS / "faults.json").read_text())
HANG_TIMEOUT_S = {"gloo": 5, "nccl": 20}


def forked(job, *args, ranks=4):
    return python("forked.py", ranks, JOBS / job, *args)


def check(trace, *options):
    """The diagnosis, once its exit code is seen to fit it."""
    result = run(["commtrace", "check", trace, "--json", *options], status=None)
    assert result.returncode in (0, 3), result.stderr
    diagnosis = json.loads(result.stdout)
    assert (result.returncode == 3) == any(finding["severity"] == "error" for finding in diagnosis["findings"])
    return diagnosis


def verdicts(trace, *options):
    """Each finding's kind, severity and culprits."""
    return [(found["kind"], found["severity"], found["culprits"]) for found in check(trace, *options)["findings"]]


def marked_site(job, function):
    """`job.py:41` for the line marked `# here` in a function or in the helper that it ends with, if there is one."""
    text = (JOBS / job).read_text()
    body = re.search(rf"^def {function}\(.*?(?=^\S)", text, re.M | re.S)
    if (mark := body[0].find("# here")) >= 0:
        return f"{job}:{len(text[: body.start() + mark].splitlines())}"
    helper = re.search(r"^    (\w+)\(job, .*\n+\Z", body[0], re.M)
    return helper and marked_site(job, helper[1])
