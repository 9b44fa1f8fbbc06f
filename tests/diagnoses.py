"""What the tests ask of `commtrace check`."""

import json
import re

from support import JOBS, run, warm

FAULTS = json.loads((JOBS / "faults.json").read_text())
HANG_TIMEOUT_S = {"gloo": 5, "nccl": 20}


def forked(job, *args, ranks=4):
    return warm(JOBS / "forked.py", ranks, JOBS / job, *args)


def check(trace, *options):
    """The diagnosis, once its exit code is seen to fit it."""
    result = run(["commtrace", "check", trace, "--json", *options], status=None)
    assert result.stdout, result.stderr
    diagnosis = json.loads(result.stdout)
    assert result.returncode == exit_code(diagnosis), result.stderr
    return diagnosis


def exit_code(diagnosis):
    if any(finding["severity"] == "error" for finding in diagnosis["findings"]):
        return 3
    return 1 if diagnosis["missing"] else 0


def verdicts(trace, *options):
    """Each finding's kind, severity and culprits. There are none only if `check` vouches for the job."""
    diagnosis = check(trace, *options)
    assert diagnosis["findings"] or not diagnosis["missing"], diagnosis["missing"]
    return [(found["kind"], found["severity"], found["culprits"]) for found in diagnosis["findings"]]


def assert_cause(findings, expected, site):
    """The findings fit a fault's entry in its .json, and the first shows `site` if there is one."""
    assert findings
    assert findings[0]["kind"] in expected["kinds"]
    blamed = {rank for finding in findings if finding["kind"] in expected["kinds"] for rank in finding["culprits"]}
    assert set(expected["culprits"]) <= blamed <= {*expected["culprits"], *expected.get("may_also_blame", [])}
    assert site in (None, findings[0]["site"])


def marked_site(job, function):
    """`job.py:41` for the line marked `# here` in a function or in the helper that it ends with, if there is one."""
    text = (JOBS / job).read_text()
    body = re.search(rf"^def {function}\(.*?(?=^\S)", text, re.M | re.S)
    if (mark := body[0].find("# here")) >= 0:
        return f"{job}:{len(text[: body.start() + mark].splitlines())}"
    helper = re.search(r"^    (\w+)\(job, .*\n+\Z", body[0], re.M)
    return helper and marked_site(job, helper[1])
