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


def assert_cause(findings, expected, sites):
    """The findings fit a fault's entry in its .json, and the first shows one of `sites` if there are any.

    That may be the line that calls a helper.
    """
    assert findings
    assert findings[0]["kind"] in expected["kinds"]
    blamed = {rank for finding in findings if finding["kind"] in expected["kinds"] for rank in finding["culprits"]}
    assert set(expected["culprits"]) <= blamed <= {*expected["culprits"], *expected.get("may_also_blame", [])}
    assert not sites or {findings[0]["site"], *findings[0]["called_from"][:1]} & set(sites)
    assert expected.get("says", "") in findings[0]["message"]
    assert all(findings[0][field] == expected[field] for field in ("confidence", "fault_in") if field in expected)


def marked_sites(job, function):
    """`job.py:41` for each line marked `# here` in a function, or else in the helper that it ends with or names."""
    text = (JOBS / job).read_text()
    body = re.search(rf"^def {function}\(.*?(?=^\S)", text, re.M | re.S)
    marks = [body.start() + mark.start() for mark in re.finditer("# here", body[0])]
    helper = re.search(r"(?:^    (\w+)\(job, .*\n+\Z|The bug is in (\w+))", body[0], re.M)
    if helper and not marks:
        return marked_sites(job, helper[1] or helper[2])
    return [f"{job}:{len(text[:mark].splitlines())}" for mark in marks]


def marked_site(job, function):
    return next(iter(marked_sites(job, function)), None)
