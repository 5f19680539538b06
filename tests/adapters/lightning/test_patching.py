import copy
import inspect
import itertools
import pickle

import pytest

from lightning_nanguard.runtime.patching import Patch


class Greeter:
    def __init__(self):
        self.name = "you"

    def greet(self, word="hello"):
        return f"{word} {self.name}"


class CopiesItsAttributes(Greeter):
    def __deepcopy__(self, memo):
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def adding(mark):
    return lambda original, *args: original(*args) + mark


@pytest.mark.parametrize("order", itertools.permutations("abc"), ids="".join)
def test_patches_come_off_in_any_order(order):
    greeter = Greeter()
    patches = {mark: Patch(greeter, "greet", adding(mark)) for mark in "abc"}
    for mark in order:
        patches.pop(mark).remove()
        assert greeter.greet() == "hello you" + "".join(patches)
    assert vars(greeter) == {"name": "you"}


def test_a_patch_comes_off_from_under_and_over_someone_elses():
    greeter = Greeter()
    greeter.greet = below = lambda: "hi"
    with Patch(greeter, "greet", adding("!")):
        assert greeter.greet() == "hi!"
    assert greeter.greet is below
    with Patch(greeter, "greet", adding("!")) as ours:
        greeter.greet = lambda: ours() + "?"
    assert greeter.greet() == "hi?"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_comes_out_as_if_never_patched(duplicate):
    greeter = Greeter()
    with Patch(greeter, "greet", adding("a")), Patch(greeter, "greet", adding("b")):
        assert vars(duplicate(greeter)) == {"name": "you"}
        assert pickle.dumps(greeter) == pickle.dumps(Greeter())
        assert greeter.greet() == "hello youab"


def test_an_owner_that_copies_its_own_attributes_gets_the_original_method():
    greeter = CopiesItsAttributes()
    with Patch(greeter, "greet", adding("!")):
        twin = copy.deepcopy(greeter)
    twin.name = "twin"
    assert twin.greet() == "hello twin"


def test_a_patch_looks_like_the_method():
    greeter = Greeter()
    with Patch(greeter, "greet", adding("!")):
        assert (str(inspect.signature(greeter.greet)), greeter.greet.__name__) == ("(word='hello')", "greet")
