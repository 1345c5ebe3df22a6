import math
from collections import namedtuple

import pytest
import torch

from hotops.ops.cat.plan import Plan
from hotops.ops.core.suites import Maker, suites
from hotops.tuner import scratch
from hotops.tuner.signature import Signature, near
from tests.support import DEVICE

CPU = torch.device("cpu")


@pytest.mark.parametrize("suite", suites(), ids=lambda suite: suite.operator.name)
def test_every_case_comes_back_from_its_text_as_the_same_problem(suite):
    for case in suite.cases:
        names = suite.operator.Args._fields
        args = case.build(Maker(DEVICE, case.dtypes[0]))[: len(names)]  # what follows is no part of the problem
        signature = Signature.of(args, DEVICE, names)
        assert Signature.parse(signature.text()) == signature
        again = scratch.made_up(signature, DEVICE)
        assert Signature.of(again, DEVICE, names) == signature
        problems = [suite.operator.problem(*each) for each in (again, args)]
        first, second = (each.problem if isinstance(each, Plan) else each for each in problems)
        assert first == second


def test_the_text():
    x = torch.empty(2, 60, 3, 5, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    args = x.requires_grad_(), [torch.empty(9, 100)[:, 1:]], (-1,), {"a": -math.inf, "b": torch.half, "c": "x"}, None
    with torch.autocast("cpu"):
        signature = Signature.of(args, CPU)
    assert signature.text() == (
        "bfloat16[2, 60, 3, 5].channels_last.cpu.grad, [float32[9, 99].strides[100, 1].offset[1].cpu], (-1,), "
        "{'a': -inf, 'b': float16, 'c': 'x'}, None, autocast=bfloat16"
    )
    assert Signature.parse(signature.text()) == signature
    assert signature.text(rounded=True).startswith(
        "bfloat16[2, 64, 3, 5].channels_last.cpu.grad, [float32[8, 91].order"
    )


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').abort()",
        "float32[2].__class__",
        "1), print(2",
        "float32[-1]",
        "float32[2.5]",
        "float32[2, 2].strides[1]",
        "float32[2].channels_last.offset[1, 2]",
        "float32[()].channels_last",
        "2 ** 2 ** 99",
        "1, x=2",
        "**{}",
        "autocast=3",
        "{[]: 1}",
        "-'a'",
        "(" * 5000,
        "\0",
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="not a list of tensors and plain values"):
        Signature.parse(text)


def test_arguments_are_found_by_name():
    fields = namedtuple("Args", "a b c", defaults=[3])
    assert Signature.parse("b=2, no_grad=True, a=1").bound(fields).text() == "a=1, b=2, c=3, no_grad=True"
    for text in ("a=1", "a=1, b=2, d=4"):
        with pytest.raises(ValueError, match="does not take a"):
            Signature.parse(text).bound(fields)


def test_an_absurd_size_is_refused_before_it_is_allocated():
    with pytest.raises(MemoryError, match="more than the device has"):
        scratch.made_up(Signature.parse("float32[1000000000, 1000000000].cpu"), CPU)


def test_near_sizes():
    assert [near(size) for size in (0, 7, 8, 56, 64, 75, 77, 224, 1000)] == [0, 7, 8, 64, 64, 64, 91, 256, 1024]
