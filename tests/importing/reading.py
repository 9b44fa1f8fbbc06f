"""What the tests ask of an import."""

import json

import commtrace
from support import run


def imported(folder, *arguments):
    """The trace that `import` makes, which it leaves in `folder`."""
    run(["commtrace", "import", *arguments, "-o", folder / "imported.msgpack", "--force"])
    return commtrace.load(folder / "imported.msgpack")


def show(*arguments):
    return json.loads(run(["commtrace", "show", *arguments, "--json"]).stdout)


def replay(*arguments, status=0):
    return json.loads(run(["replay", *arguments, "--backend", "cpu", "--verify", "--json"], status=status).stdout)


def refusal(*arguments):
    return run(["commtrace", "check", *arguments], status=1).stderr


def fields(trace, ops, names):
    """Some fields of each op. `group` is its group's members."""

    def field(op, name):
        return trace.groups[op.key.pg_id].ranks if name == "group" else getattr(op, name)

    return [tuple(field(op, name) for name in names.split()) for op in ops]


def notes(trace, rank=0):
    return " | ".join(note["text"] for note in trace.ranks[rank].events("note"))
