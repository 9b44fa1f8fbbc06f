"""`watch` reports a slowdown with its cause, on a terminal and as metrics too."""

import contextlib
import json
import os
import pty
import re
import select
import shutil
import subprocess
from pathlib import Path

import pytest

from diagnoses import forked
from support import JOBS, TIMEOUT_S, environment, run, started
from traces import site_of
from watching import watching

MONITORING = Path(__file__).parents[2] / "examples/monitoring"
SLOWDOWNS = json.loads((JOBS / "slowdowns.json").read_text())


def promtool(*arguments, stdin=None):
    program = shutil.which("promtool")
    assert program, "scripts/programs.sh installs promtool"
    result = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@contextlib.contextmanager
def on_terminal(folder):
    """Gives a function that reads until the terminal has shown a pattern."""
    (screen, terminal), shown = pty.openpty(), bytearray()

    def until(pattern):
        while not re.search(pattern, shown.decode(errors="replace")):
            assert select.select([screen], [], [], TIMEOUT_S)[0], shown
            shown.extend(os.read(screen, 1 << 16))
        return shown.decode(errors="replace")

    env = environment({"TERM": "xterm"})
    with subprocess.Popen(["commtrace", "watch", folder], env=env, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        try:
            yield until
        finally:
            process.kill()
            os.close(screen)


def test_a_rank_that_gets_slow_is_named_in_events_in_metrics_and_on_a_terminal(tmp_path):
    shards = tmp_path / "shards"
    with (
        watching(shards, "--listen", 0) as watcher,
        on_terminal(shards) as shown,
        started(forked("watched.py", tmp_path, ranks=3), {"COMMTRACE_DIR": shards}) as job,
    ):
        watcher.running.until(lambda: watcher.value("steps_total") > 20 and not watcher.value("slow"))
        assert (watcher.value("ranks"), watcher.get("/healthz")) == (3, (200, "ok\n"))
        assert 0.2 <= watcher.value("step_seconds") < 2
        shown(r"3 ranks: running, \d+ steps, [\d.]+ steps/s, \d+ ms a step \([+-]\d+%\)\s+last steps  [▁-█]{8}")

        # A busy machine may have slowed the job before.
        earlier = len(watcher.events("slowdown"))
        (tmp_path / "slow").touch()
        slowdown, first = watcher.event("slowdown", earlier), int(job.result().stdout)
        cause = slowdown["cause"]
        assert (cause["kind"], cause["ranks"], cause["site"]) == ("slow_rank", [1], site_of("watched.py", "# computes"))
        assert slowdown["since_step"] <= first + 2 <= slowdown["step"] < first + 20
        (culprit,) = (labels for labels, _ in watcher.samples("culprit") if labels["rank"] == "1")
        assert (culprit["kind"], culprit["rank"], culprit["host"]) == ("slow_rank", "1", cause["hosts"][0])
        assert "progress" not in shown(r"(?s)slowdown: since step.*slowed by   slow_rank on rank 1.*waited for  rank 1")

        metrics = watcher.get("/metrics")[1]
        promtool("check", "metrics", stdin=metrics)
        used = re.findall(r"commtrace_watch_\w+", "".join(path.read_text() for path in MONITORING.iterdir()))
        assert set(used) <= set(re.findall(r"^\w+", metrics, re.M))

        (tmp_path / "slow").unlink()
        watcher.running.until(lambda: not watcher.value("slow"))
        assert watcher.event("recovered")["from"] == "slowdown"
        (tmp_path / "stop").touch()
        assert watcher.event("finished")["state"] == "finished"
        assert [labels["state"] for labels, value in watcher.samples("state") if value] == ["finished"]
        assert (watcher.value("slowdowns_total"), watcher.events("hang")) == (len(watcher.events("slowdown")), [])


@pytest.mark.long
@pytest.mark.parametrize("name", ["throttled", "slow_rank", "slow_loader", "uneven_stages"])
def test_a_slowdown_gets_the_cause_that_why_gives_within_twenty_steps(tmp_path, name):
    with watching(tmp_path) as watcher:
        run(forked("slowdowns.py", name), {"COMMTRACE_DIR": tmp_path})
        assert watcher.status() == 0
        slowdown, (expected,) = watcher.events("slowdown")[0], SLOWDOWNS[name]["causes"]
    assert slowdown["cause"]["kind"] in expected["kinds"]
    assert slowdown["cause"]["ranks"] == expected.get("ranks", [])
    assert slowdown["step"] < (16 if name == "throttled" else 0) + 20


def test_promtool_accepts_the_alerts_and_the_dashboards_queries_and_a_hang_fires(tmp_path):
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    queries = [{"record": f"panel{it['id']}{q['refId']}", "expr": q["expr"]} for it in panels for q in it["targets"]]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": queries}]}))
    promtool("check", "rules", MONITORING / "alerts.yml", tmp_path / "queries.yml")

    series = {"hung": "0 0 1 1", "wait_seconds": "0 400 460 520"}
    inputs = [{"series": f'commtrace_watch_{name}{{world="a"}}', "values": values} for name, values in series.items()]
    firing = [
        {
            "expr": "count by (alertname) (ALERTS)",
            "eval_time": time,
            "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
        }
        for time, alert in [("1m", "CommtraceLongWait"), ("3m", "CommtraceJobHung")]
    ]
    cases = [{"interval": "1m", "input_series": inputs, "promql_expr_test": firing}]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": cases}))
    promtool("test", "rules", tmp_path / "test.yml")
