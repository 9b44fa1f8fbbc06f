"""The names and parameters that the manual shows stay."""

import dataclasses
import inspect
from inspect import Parameter

import commtrace
from compatibility.pins import assert_pinned, shown_in

SHOWN = shown_in("docs/python-api.md", "docs/custom-ops.md")


def parameters(name, function):
    all_of_them = inspect.signature(function).parameters.values()
    for place, it in enumerate(all_of_them):
        if it.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD) and it.name != "self":
            yield f"{name} takes an argument in place {place}", it.name in SHOWN or it.default is Parameter.empty
        if it.kind in (Parameter.KEYWORD_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {it.name} by name", it.name in SHOWN
    required = sum(it.default is Parameter.empty for it in all_of_them)
    yield f"{name} needs {required} of its arguments", True


def facts(name, thing):
    """Each fact, and whether the manual shows it."""
    is_named = name.rpartition(".")[2] in SHOWN
    yield name, is_named
    if inspect.isfunction(thing):
        yield from ((fact, is_shown and is_named) for fact, is_shown in parameters(name, thing))
    elif inspect.isclass(thing):
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        for member in {*fields, *vars(thing)}:
            if not member.startswith("_"):
                yield from facts(f"{name}.{member}", vars(thing).get(member))


def test_the_pinned_names_and_parameters_are_there():
    today = dict(fact for name in commtrace.__all__ for fact in facts(name, getattr(commtrace, name)))
    assert_pinned("python.txt", today)
