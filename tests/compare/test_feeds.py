"""Each feed, as its consumer reads it."""

import json
import shutil
from html.parser import HTMLParser

import cmarkgfm
import junitparser
import pytest
from cmarkgfm.cmark import Options
from prometheus_client.parser import text_string_to_metric_families

from runs import MIB, Call, steady
from support import run

FEEDS = ("markdown", "junit", "bencher", "github-benchmark", "prometheus")
# Markup of each of the formats. It is the benchmark's name, a file's, a group's, a label and a version.
AWKWARD = '<img src=x> "a|b" \\ `c` *d* _e_ ~~f~~ [g](h) &amp; ]]> @i #1 $j$ http://k.example www.l.example m@n.example'


def write_feeds(folder, name, text, *options, transfer_ms=20, status=4):
    def job(transfer_ms, **options):
        call = Call(f"{text}.py:10", transfer_ms=transfer_ms, group=1)
        return steady(call, groups=[{"ranks": [0, 1], "description": text}], **options)

    base = job(10, process={"versions": {"nccl": "2.27.5"}}).save(folder, "base.jsonl")
    new = job(transfer_ms, process={"versions": {"nccl": text}}, run={"labels": {text: text}}).save(folder, "new.jsonl")
    flags = [part for feed in FEEDS for part in (f"--{feed}", folder / feed)]
    run(["commtrace", "compare", base, new, "--feed-name", name, *flags, *options], status=status)
    return {feed: folder / feed for feed in FEEDS}


@pytest.fixture(scope="module", params=["plain", AWKWARD], ids=["plain", "awkward"])
def text(request):
    return request.param


@pytest.fixture(scope="module")
def feeds(tmp_path_factory, text):
    return write_feeds(tmp_path_factory.mktemp("feeds"), text, text, "--bandwidth-threshold", 10)


class Page(HTMLParser):
    """What GitHub's own parser makes of Markdown, with raw HTML let through."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(cmarkgfm.github_flavored_markdown_to_html(path.read_text(), Options.CMARK_OPT_UNSAFE))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def cases(path):
    (suite,) = junitparser.JUnitXml.fromfile(str(path))
    outcomes = [type(result).__name__ for case in suite for result in case.result]
    assert (suite.tests, suite.failures, suite.skipped) == (
        len(list(suite)),
        *map(outcomes.count, ["Failure", "Skipped"]),
    )
    return {case.name: case for case in suite}


def samples(path):
    promtool = shutil.which("promtool")
    assert promtool, "scripts/programs.sh installs promtool"
    run(["sh", "-c", '"$0" check metrics < "$1"', promtool, path])
    return [sample for family in text_string_to_metric_families(path.read_text()) for sample in family.samples]


def test_markdown(feeds, text):
    page = Page(feeds["markdown"])
    assert page.tags == {
        "h3",
        "p",
        "strong",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "details",
        "summary",
    }
    assert not any(mention in it for it in page.texts for mention in ("@i", "#1"))
    texts = [it.replace("\u200b", "") for it in page.texts if it.strip()]
    assert texts[0] == f"{text}: failed"
    assert texts[1].startswith("REGRESSION: step time +20.0%")
    assert {text, f"{text}.py:10", f"bus bandwidth of group 1 ({text})"} <= set(texts)


def test_junit(feeds, text):
    found = cases(feeds["junit"])
    assert {name: (case.classname, case.is_passed) for name, case in found.items()} == {
        "step time": (text, False),
        f"bus bandwidth of group 1 ({text})": (text, False),
        "the runs are sound": (text, True),
    }
    assert f"{text}.py:10" in found["step time"].result[0].text


@pytest.mark.parametrize(("options", "status", "outcome"), [([], 0, "Skipped"), (["--strict"], 1, "Failure")])
def test_junit_has_an_inconclusive_gate_as_the_exit_code_does(tmp_path, options, status, outcome):
    feeds = write_feeds(tmp_path, "job", "plain", *options, transfer_ms=12, status=status)
    assert [type(result).__name__ for result in cases(feeds["junit"])["step time"].result] == [outcome]


def test_bencher(feeds, text):
    assert json.loads(feeds["bencher"].read_text()) == {
        text: {
            "latency": {"value": 60e6, "lower_value": 60e6, "upper_value": 60e6},
            "mean-step-time": {"value": 60e6},
            "p99-step-time": {"value": 60e6},
            "start-up-time": {"value": 0.5e9},
            "communicator-memory": {"value": 400 * MIB},
        },
        f"{text}/group 1": {"bus-bandwidth": {"value": pytest.approx(4 * MIB / 20e6)}},
    }


def test_github_action_benchmark(feeds, text):
    entries = json.loads(feeds["github-benchmark"].read_text())
    assert {entry["name"]: (entry["value"], entry["unit"]) for entry in entries} == {
        f"{text}: step time": (60, "ms"),
        f"{text}: bus time of group 1": (pytest.approx(20e9 / (4 * MIB)), "ms/GB"),
        f"{text}: start-up time": (0.5, "s"),
        f"{text}: communicator memory": (400, "MiB"),
    }
    assert all(f"nccl: {text}" in entry["extra"] and isinstance(entry.get("range", ""), str) for entry in entries)


def test_prometheus(feeds, text):
    found = samples(feeds["prometheus"])
    values = {(it.name.removeprefix("commtrace_"), it.labels.get("verdict")): it.value for it in found}
    assert [values[f"{it}step_seconds", None] for it in ("", "mean_", "p99_")] == pytest.approx([0.06] * 3)
    assert values["step_change_ratio", None] == pytest.approx(0.2)
    assert (values["passed", None], values["verdict", "regression"], values["verdict", "same"]) == (0, 1, 0)
    assert {it.labels["benchmark"] for it in found} == {text}
    (info,) = [it.labels for it in found if it.name == "commtrace_run_info"]
    assert [value for name, value in info.items() if name == "nccl" or name.startswith("label_")] == [text, text]


def test_control_characters_break_no_feed(tmp_path):
    feeds = write_feeds(tmp_path, "job", "a\nb\x00\x1b[2J\uffff\r\n# c", "--bandwidth-threshold", 10)
    assert "h1" not in Page(feeds["markdown"]).tags
    assert "a\\nb" in cases(feeds["junit"])["step time"].result[0].text
    assert any("a\\nb" in sample.labels.get("nccl", "") for sample in samples(feeds["prometheus"]))


def test_a_feed_on_standard_output_has_it_alone(save):
    result = run(["commtrace", "compare", *save(steady(Call()), steady(Call())), "--bencher", "-"])
    assert list(json.loads(result.stdout)) == ["commtrace", "commtrace/group 0"]
    assert result.stderr.startswith("same: step time +0.0%")
