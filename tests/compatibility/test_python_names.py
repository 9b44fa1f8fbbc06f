"""The package's names and signatures only ever grow."""

import dataclasses
import inspect
from inspect import Parameter

import commtrace
from compatibility.pins import assert_pinned


def parameters(name, function):
    for place, it in enumerate(inspect.signature(function).parameters.values()):
        if it.name == "self":
            continue
        if it.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {it.name} in place {place}"
        if it.kind in (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {it.name} by name"
        if it.default is not Parameter.empty:
            yield f"{name} has {it.name}={it.default!r}"
    required = [it.name for it in inspect.signature(function).parameters.values() if it.default is Parameter.empty]
    yield f"{name} needs only ({', '.join(required)})"


def facts(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from parameters(name, thing)
    elif inspect.isclass(thing):
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        yield from (f"{name}[{place}] is {field}" for place, field in enumerate(getattr(thing, "_fields", ())))
        for member in {*fields, *vars(thing)}:
            if not member.startswith("_") or member in ("__enter__", "__exit__"):
                yield from facts(f"{name}.{member}", None if member.startswith("_") else vars(thing).get(member))


def test_the_names_and_signatures_are_the_pinned_ones():
    assert_pinned("python.txt", [fact for name in commtrace.__all__ for fact in facts(name, getattr(commtrace, name))])
