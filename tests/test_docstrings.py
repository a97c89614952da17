"""The public docstrings, from which the API reference is made."""

import dataclasses
import doctest
import inspect
import re
import typing

import pytest
import torch

import normkit
from normkit import extend, functional, reports
from normkit.docstrings import with_common_arguments


def public(*modules):
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def is_called_by_users(value):
    if inspect.isclass(value):
        return not (issubclass(value, Exception) or typing.is_typeddict(value))
    return inspect.isfunction(value)


def entries(owner, section):
    """The names that a section of the docstring describes. One that is inherited from torch does not count."""
    found = re.search(rf"^{section}:\n((?:    .*\n?)+)", inspect.cleandoc(owner.__doc__ or ""), re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", found[1], re.MULTILINE) if found else []


CALLABLES = {name: value for name, value in public(normkit, functional, extend).items() if is_called_by_users(value)}
RESULTS = public(reports)
EVERYTHING = {"normkit.extend": extend} | CALLABLES | RESULTS


@pytest.mark.parametrize("name", CALLABLES)
def test_each_argument_is_described_and_there_is_an_example(name):
    owner = CALLABLES[name]
    assert entries(owner, "Args") == list(inspect.signature(owner).parameters)
    assert doctest.DocTestParser().get_examples(owner.__doc__)


@pytest.mark.parametrize("name", RESULTS)
def test_each_field_of_a_result_is_described(name):
    result = RESULTS[name]
    fields = (
        [field.name for field in dataclasses.fields(result)] if dataclasses.is_dataclass(result) else result._fields
    )
    assert entries(result, "Attributes") == list(fields)


@pytest.mark.parametrize("name", EVERYTHING)
def test_the_example_runs_and_prints_what_it_shows(name):
    names = {"torch": torch, "normkit": normkit, "extend": extend}
    names |= {function: getattr(functional, function) for function in functional.__all__}
    example = doctest.DocTestParser().get_doctest(EVERYTHING[name].__doc__ or "", names, name, None, None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0


def test_a_docstrings_own_description_wins_over_the_common_one():
    @with_common_arguments
    def norm(input, eps, weight):
        """Summary.

        Args:
            eps: Its own,
                on two lines.

        Example:
            >>> norm
        """

    assert entries(norm, "Args") == ["input", "eps", "weight"]
    assert "    eps: Its own,\n        on two lines.\n    weight: A factor" in norm.__doc__
