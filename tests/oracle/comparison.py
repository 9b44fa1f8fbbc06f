"""Compares the NCCL calls of two runs. Each function below leaves out one thing, and says why it does not count."""

import difflib
from dataclasses import replace

from stand_in.listing import Creation, Ending, Group, Op, calls_by_device


def flatten(calls):
    """NCCL acts only at the end of the outermost group, so the groups within it mean nothing."""
    return [op for call in calls for op in (flatten(call.calls) if isinstance(call, Group) else [call])]


def without_idle_groups(calls):
    """NCCL puts each lone call in a group of its own, and does nothing for an empty group."""
    for call in calls:
        members = flatten([call])
        yield from [Group(members)] if len(members) > 1 else members


def without_shutdown(calls):
    """Whether communicators are destroyed, aborted or left to the process's end matters only if calls follow."""
    while calls and isinstance(calls[-1], Ending):
        calls = calls[:-1]
    return calls


def with_defaults_unsaid(creation):
    """ncclCommInitRank is ncclCommInitRankConfig with nothing set, and a communicator blocks unless told otherwise."""
    function = creation.function.removesuffix("Config")
    config = {name: value for name, value in creation.config.items() if (name, value) != ("blocking", 1)}
    return replace(creation, function=function, config=config)


def with_streams_by_first_use(op, streams):
    """A stream's handle means nothing. Which calls share one does."""
    return replace(op, stream=streams.setdefault(op.stream, len(streams)))


def canonical(calls):
    streams = {}

    def rewrite(call):
        if isinstance(call, Group):
            return Group([rewrite(member) for member in call.calls])
        if isinstance(call, Creation):
            return with_defaults_unsaid(call)
        return with_streams_by_first_use(call, streams) if isinstance(call, Op) else call

    return [rewrite(call) for call in without_shutdown(list(without_idle_groups(calls)))]


def lines(log):
    return [f"{device}: {call}" for device, calls in calls_by_device(log).items() for call in canonical(calls)]


def differences(job_log, replay_log):
    """A diff from the job's calls to the replay's, which is empty if they are the same."""
    return "\n".join(difflib.unified_diff(lines(job_log), lines(replay_log), "job", "replay", lineterm="", n=2))
