"""Generated kernels: random regions against float64, and what they save, share and refuse."""

import math
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F

from hotops.ops.core import tiling
from hotops.ops.core.codegen import copies, geometry
from hotops.ops.core.suites import Maker
from hotops.ops.pointwise import POINTWISE, cases
from hotops.ops.pointwise.operators import CASTS, OPERATORS, REDUCTIONS
from hotops.ops.pointwise.program import Args, Program, Step, parsed
from hotops.runtime.launch import Launch
from hotops.tuner import checking
from hotops.tuner.arguments import map_tensors
from hotops.tuner.operator import NoKernel
from tests.support import DEVICE, images, needs_gpu, outcome

pytestmark = pytest.mark.usefixtures("triton_backend")

UNARY = [name for name, each in OPERATORS.items() if not any(each.derivatives[1:]) and name not in REDUCTIONS | CASTS]
BOUNDS = {"leaky_relu": [0.3], "elu": [0.7], "hardtanh": [-0.5, 0.75]}


def laid_out(draw, shape, dtype, order):
    """In that order of axes or in any, sometimes with gaps or off its alignment."""
    order = order if draw.random() < 0.85 else draw.sample(order, len(order))
    gap = draw.choice([0, 0, 0, 3, 8])
    sizes = [shape[axis] + gap * (axis == order[-1] and shape[axis] > 1) for axis in order]
    whole = torch.randn(sizes, device=DEVICE).to(dtype)[..., -shape[order[-1]] :]
    return whole.permute([order.index(axis) for axis in range(len(shape))])


def random_region(draw):
    rank = draw.choice([2, 3, 4, 4, 4, 5])
    shape = [draw.choice([1, 2, 3]), draw.choice([2, 5, 8, 72]), *(draw.choice([1, 3, 4]) for _ in range(rank - 2))]
    order = draw.choice([[*range(rank)], [0, *range(2, rank), 1]])
    spans = [range(rank)] * 3 + [[1], [0, 1], [0], [], [0, *range(2, rank)]]
    dtype, inputs, numbers, steps = (
        draw.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16]),
        [],
        [],
        [],
    )

    def step(name, *operands, settings=()):
        steps.append(Step(f"t{len(steps)}", name, operands, settings))
        return steps[-1].result

    def number(value):
        numbers.append(value)
        return f"k{len(numbers) - 1}"

    def tensor(axes):
        sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        made = laid_out(draw, sizes, dtype if draw.random() < 0.8 else torch.float32, order)
        inputs.append(made.detach().requires_grad_(not inputs or draw.random() < 0.7))
        return f"x{len(inputs) - 1}"

    def unary(value):
        name = draw.choice(UNARY)
        value = step("add", step("square", value), number(1)) if "sqrt" in name else value
        return step(name, value, *map(number, BOUNDS.get(name, ())))

    def operand():
        value = tensor(draw.choice(spans))
        return unary(value) if draw.random() < 0.3 else value

    value = tensor(range(rank))
    for _ in range(draw.randint(1, 4)):
        match name := draw.choice(["add", "sub", "mul", "div", "addcmul", "scale", "gate", "unary"]):
            case "unary":
                value = unary(value)
            case "gate":
                value = step("mul", value, unary(value))
            case "scale":
                value = step(draw.choice(["sub", "mul"]), number(draw.uniform(-2, 2)), value)
            case "div":
                value = step(name, value, step("add", step("abs", operand()), number(0.5)))
            case "addcmul":
                value = step(name, operand(), value, operand())
            case _:
                value = step(name, value, operand())
    outputs = [value] * draw.randint(1, 2) + [unary(value) for _ in range(draw.random() < 0.3)]
    axes = tuple(draw.choice([range(2, rank), [0, *range(2, rank)], [1], range(rank)]))
    if draw.random() < 0.4 and math.prod(shape[axis] for axis in axes) > 1:
        outputs.append(step(draw.choice(["sum", "mean", "norm"]), value, settings=(axes, draw.random() < 0.5)))
    volatile = [name for name in (*(f"x{i}" for i in range(len(inputs))), value) if draw.random() < 0.3]
    return Args(inputs, str(Program(steps, outputs)), tuple(numbers), tuple(volatile)), order


def results_of(run, args, grads):
    """`grads` has None for an output that the loss leaves out."""
    outputs, wanted = run(*args), [each for each in args.inputs if each.requires_grad]
    used = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if grad is not None]
    return [*outputs, *torch.autograd.grad([y for y, _ in used], wanted, [grad for _, grad in used])]


def assert_as_accurate_as_pytorch(args, grads):
    wide_args, wide_grads = map_tensors(lambda each: checking.widened(each.cpu()), (args, grads))
    exacts = results_of(POINTWISE.exact, wide_args, wide_grads)
    found, stocks = (results_of(run, args, grads) for run in (POINTWISE, POINTWISE.reference))
    coarsest = min((each.dtype for each in args.inputs), key=lambda dtype: dtype.itemsize)
    for i, (exact, ours, stock) in enumerate(zip(exacts, found, stocks, strict=True)):
        assert (ours.dtype, ours.shape) == (stock.dtype, stock.shape), args.program
        assert i >= len(grads) or ours.stride() == stock.stride(), args.program
        exact, ours, stock = (each.detach().cpu().double() for each in (exact, ours, stock))
        is_finite = exact.isfinite()
        assert torch.equal(ours.isfinite(), is_finite), (args.program, i)
        if i < len(grads):
            torch.testing.assert_close(ours[~is_finite], exact[~is_finite], equal_nan=True, msg=args.program)
        # A short sum can cancel, so its error is held to the size of its terms.
        size = max(exact[is_finite].norm(), math.sqrt(args.inputs[0].numel()))
        errors = [(each - exact)[is_finite].norm() / size for each in (ours, stock)]
        assert errors[0] <= checking.tolerance(errors[1], coarsest), (args.program, i)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_EXAMPLES", 40))))
def test_a_random_region(seed, launches, monkeypatch):
    monkeypatch.setattr(tiling, "MIN_FOLDED_ROWS", 1 if seed % 2 else tiling.MIN_FOLDED_ROWS)
    monkeypatch.setattr(geometry, "MIN_LINED_ROWS", 1 if seed % 3 else geometry.MIN_LINED_ROWS)
    draw = random.Random(seed)
    torch.manual_seed(seed)
    args, order = random_region(draw)
    while isinstance(outcome(POINTWISE.problem, *args), NoKernel):
        args, order = random_region(draw)
    # PyTorch's own kernels disagree on a clamp's gradient at a NaN.
    if draw.random() < 0.4 and not re.search("hard|relu6", args.program):
        x = draw.choice(args.inputs).detach()
        x[tuple(map(draw.randrange, x.shape))] = draw.choice([math.inf, -math.inf, math.nan])
    outputs = POINTWISE.reference(*args)
    orders = [order if y.dim() == len(order) else [*range(y.dim())] for y in outputs]
    grads = [
        laid_out(draw, y.shape, y.dtype, each) if y.dim() else torch.ones_like(y)
        for y, each in zip(outputs, orders, strict=True)
    ]
    if len(grads) > 1 and draw.random() < 0.3:
        grads[draw.randrange(len(grads))] = None
    assert_as_accurate_as_pytorch(args, grads)
    assert launches[0] == "region_forward"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_an_operator_at_its_extremes(name, dtype, launches):
    """PyTorch's own kernels disagree on the gradient at a NaN, and on a few values at an infinity."""
    finite = [0, -0.0, 1e-3, -1e-3, 0.59, 0.61, -0.5, 0.75, 2.5, -2.5, -3, 3, 6, 7, -20, 20, 200, -200]
    x = torch.tensor([*finite, math.inf, -math.inf, math.nan], device=DEVICE, dtype=dtype, requires_grad=True)
    numbers = tuple(BOUNDS.get(name, ()))
    args = Args([x], str(Program([Step("t0", name, ("x0", "k0", "k1")[: 1 + len(numbers)])], ["t0"])), numbers)
    ours = results_of(POINTWISE, args, [torch.ones_like(x)])
    wide = map_tensors(lambda each: each.cpu().double(), args)
    exact = results_of(POINTWISE.exact, wide, [torch.ones(len(x), dtype=torch.float64)])
    y, grad, exact_y, exact_grad = (each.detach().cpu().to(dtype) for each in (*ours, *exact))
    close = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 2 * torch.finfo(dtype).eps, "equal_nan": True}
    torch.testing.assert_close(y, exact_y, **close)
    torch.testing.assert_close(grad[: len(finite)], exact_grad[: len(finite)], **close)
    assert launches[0] == "region_forward"


@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("region", [cases.excitation, cases.residual, cases.squeeze], ids=lambda each: each.__name__)
def test_an_infinity_or_nan_reaches_what_it_would_and_no_more(region, poison, launches):
    args = region(Maker(DEVICE, torch.float32), 2, 5, 3, 3)
    args.inputs[0][1, 2, 0, 1] = poison
    args = map_tensors(lambda each: each, args._replace(inputs=[each.requires_grad_() for each in args.inputs]))
    assert_as_accurate_as_pytorch(args, [torch.randn_like(each) for each in POINTWISE.reference(*args)])
    assert launches


@pytest.mark.parametrize("slopes", [[0.25], [-0.5, 0, 2]])
def test_a_learnt_slope_at_its_extremes(slopes, launches):
    x = torch.tensor([[0, -0.0, -2, 3, math.inf], [-1, 1, 0, -4, 2], [math.nan, 5, -5, 0, 1]], device=DEVICE).t()
    inputs = [x.requires_grad_(), torch.tensor(slopes, device=DEVICE, requires_grad=True)]
    args, grads = Args(inputs, "t0 = prelu(x0, x1, 1); return t0"), [torch.randn_like(x)]
    found = results_of(POINTWISE, args, grads)
    torch.testing.assert_close(found, results_of(POINTWISE.reference, args, grads), equal_nan=True)
    assert launches[:2] == ["region_forward", "region_backward"]


def test_the_second_derivative_of_elu(launches):
    x, found = torch.tensor([-1.0, 0, 1, 200], device=DEVICE, requires_grad=True), []
    for run in (POINTWISE, POINTWISE.reference):
        (y,) = run(*Args([x], "t0 = mul(x0, k0); t1 = elu(t0, k1); return t1", (2.0, 1.0)))
        found.append(torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].sum(), x))
    torch.testing.assert_close(*found)
    assert launches == ["region_forward"]


def test_the_gradient_of_a_norm_of_zeros_is_zero(launches):
    x = torch.zeros(2, 8, 3, device=DEVICE, requires_grad=True)
    (norms,) = POINTWISE(*Args([x], "t0 = norm(x0, (2,), True); return t0"))
    assert torch.equal(torch.autograd.grad(norms.sum(), x)[0], x)
    assert launches == ["region_forward", "region_backward"]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 8:],
        lambda x: x.contiguous()[:, 1:],
        lambda x: x.contiguous()[:, :, 1:],
        lambda x: x[:, :1].expand_as(x),
    ],
    ids=["slice", "transposed", "transposed with gaps", "expanded"],
)
def test_a_gradient_is_relaid_by_a_kernel(view, launches, monkeypatch):
    monkeypatch.setattr(copies, "MIN_ELEMENTS", 0)
    x = view(images(2, 24, 8, 6, dtype=torch.float16))
    strides = images(*x.shape).stride()
    copy = copies.relaid(x, strides)
    assert (copy.stride(), launches) == (strides, ["region_copy"])
    assert torch.equal(copy, x)


def test_a_gradient_passes_a_factor_of_one_with_no_kernel(launches):
    x, other, grad = images(grad=True), images(), images()
    (y,) = POINTWISE(*Args([x, other], "t0 = add(x0, x1); t1 = div(t0, k0); return t1", (1.0,)))
    assert torch.equal(y, x + other)
    assert torch.equal(torch.autograd.grad(y, x, grad)[0], grad)
    assert launches == ["region_forward"]


def test_a_cast_rounds_and_overflows():
    x = torch.tensor([1 + 2**-12, 7e4], device=DEVICE)
    (y,) = POINTWISE(*Args([x], "t0 = float16(x0); t1 = float32(t0); return t1"))
    assert y.tolist() == [1, math.inf]


def saved_by(args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each.detach(), lambda each: each):
        outputs = POINTWISE(*args)
    names = {each.data_ptr(): f"x{i}" for i, each in enumerate(args.inputs)} | {outputs[0].data_ptr(): "output"}
    return [names.get(each.data_ptr(), "new") for each in saved]


@pytest.mark.parametrize(
    ("steps", "volatile", "expected"),
    [
        ("t0 = add(x0, x1); t1 = mul(t0, k0)", (), []),
        ("t0 = add(x0, x1); t1 = relu(t0)", ("t1",), ["output"]),
        ("t0 = add(x0, x1); t1 = leaky_relu(t0, k0)", (), ["output"]),
        ("t0 = add(x0, x1); t1 = leaky_relu(t0, k0)", ("t1",), ["new"]),
        ("t0 = add(x0, x1); t1 = silu(t0)", (), ["new"]),
        ("t0 = mul(x0, x1); t1 = silu(t0)", ("x0", "x1"), ["x0", "x1"]),
        ("t0 = mul(x0, k0); t1 = silu(t0)", (), ["x0"]),
        ("t0 = mul(x0, k0); t1 = silu(t0)", ("x0",), ["new"]),
    ],
)
def test_it_saves_the_least_and_nothing_that_may_be_overwritten(steps, volatile, expected):
    assert saved_by(Args([images(grad=True), images(grad=True)], f"{steps}; return t1", (0.5,), volatile)) == expected


def test_what_only_one_branch_saves_may_be_overwritten():
    x, program = images(grad=True), "t0 = mul(x0, k0); t1 = abs(t0); return t0, t1"
    y, _ = POINTWISE(*Args([x], program, (2.0,), volatile=("t0",)))
    assert torch.equal(torch.autograd.grad(y.mul_(3).sum(), x)[0], torch.full_like(x, 6))


def test_an_output_takes_the_memory_of_a_spent_input_only():
    x, other = images(), images()
    expected, program = F.silu(x + other), "t0 = add_(x0, x1); t1 = silu(t0); return t1"
    for spent in ((), ("x0",)):
        (y,) = POINTWISE(*Args([x, other], program, spent=spent))
        torch.testing.assert_close(y, expected)
        assert (y.data_ptr() == x.data_ptr()) == bool(spent)


def test_sizes_and_numbers_change_no_kernel(monkeypatch):
    kernels = set()
    monkeypatch.setattr(Launch, "__call__", lambda launch, *_: kernels.add(launch.kernel))
    for shape, numbers in (((2, 8, 3, 3), (0.2, 0.1)), ((3, 24, 5, 4), (2, 0.3))):
        POINTWISE(*cases.residual(Maker(DEVICE, torch.float32), *shape)._replace(numbers=numbers))
    assert len(kernels) == 1


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: (images(2, 3, 4, 4), images(2, 5, 4, 4)),
        lambda: (images(2, 1, 4, 4), images(2, 5, 4, 4)),
        lambda: (images(0, 3, 4, 4), images(1, 3, 4, 4)),
        lambda: (images().long(), images()),
        lambda: (images(), images() > 0),
        lambda: (images(dtype=torch.float64), images()),
        lambda: (images(), torch.tensor(2.0).double()),
        lambda: (images(), images().to_sparse()),
    ],
)
def test_other_calls_get_pytorchs_results_and_errors(inputs, launches):
    x, other = inputs()
    expected = outcome(lambda: x.clone().add_(other).neg())
    found = outcome(lambda: POINTWISE(*Args([x, other], "t0 = add_(x0, x1); t1 = neg(t0); return t1"))[0])
    assert repr(found) == repr(expected)
    assert not launches


@pytest.mark.parametrize(
    "text",
    [
        "t0 = eval(x0); return t0",
        "t0 = neg(x0); return t0, print()",
        "t0 = neg(t0); return t0",
        "t0 = add(x0); return t0",
        "t0 = sum(x0, print()); return t0",
        "t0 = sum(x0, (1; return t0",
        "t0 = neg_(x0); t1 = add(t0, x0); return t1",
    ],
)
def test_a_damaged_program_is_refused(text):
    with pytest.raises(ValueError, match=r"is not a step|unknown|wrong count"):
        parsed(text)


@needs_gpu
@pytest.mark.gib(30)
@pytest.mark.parametrize("shape", [(2**31 + 2**20,), (33, 2**20, 64)], ids=["flat", "samples"])
def test_more_than_2_to_the_31_elements(shape, launches):
    x = torch.zeros(shape, device=DEVICE, dtype=torch.bfloat16)
    x.view(-1)[-1] = 3
    scale = torch.full([n if axis != 1 else 1 for axis, n in enumerate(shape)] if len(shape) > 1 else [1], 2.0).to(x)
    (y,) = POINTWISE(*Args([x.requires_grad_(), scale.requires_grad_()], "t0 = mul(x0, x1); return t0"))
    grads = torch.autograd.grad(y, (x, scale), y.detach())
    for found, last in zip((y, *grads), (6, 12, 18), strict=True):
        assert (found.view(-1)[-1].item(), found.view(-1)[:-1].any().item()) == (last, False)
    assert launches[:2] == ["region_forward", "region_backward"]
