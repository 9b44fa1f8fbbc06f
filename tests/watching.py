"""Runs `commtrace watch` beside a job, and reads what it says."""

import contextlib
import json
import re
import urllib.error
import urllib.request
from dataclasses import dataclass

from support import Running, started

ALARMS = ("hang", "finding")
PATIENCE_S = 120


@dataclass
class Watcher:
    running: Running

    def events(self, *names):
        """All so far, or those with these names."""
        lines = self.running.result().stdout.split("\n")[:-1]
        return [event for event in map(json.loads, lines) if not names or event["event"] in names]

    def event(self, name, number=0, **fields):
        """Waits for the event with this name and these fields, or for a later one of them."""

        def found():
            return [event for event in self.events(name) if fields.items() <= event.items()][number:]

        return self.running.until(found, PATIENCE_S)[0]

    def status(self):
        self.running.until(lambda: self.running.process.poll() is not None, PATIENCE_S)
        return self.running.process.returncode

    def get(self, path):
        """The status and the text of a page, from the address on loopback that it has named."""
        found = self.running.until(lambda: re.search(r"http://127\.0\.0\.1:\d+", self.running.result().stderr))
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(found[0] + path) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def samples(self, name):
        """The labels and the value of each sample of a metric."""
        found = re.findall(rf"^commtrace_watch_{name}(?:{{(.*)}})? (\S+)$", self.get("/metrics")[1], re.M)
        return [(dict(re.findall(r'(\w+)="((?:\\.|[^"\\])*)"', labels)), float(value)) for labels, value in found]

    def value(self, name):
        return sum(value for _, value in self.samples(name))


@contextlib.contextmanager
def watching(folder, *options, env=None, cwd=None):
    with started(["commtrace", "watch", folder, "--json", *options], env, cwd) as running:
        yield Watcher(running)
