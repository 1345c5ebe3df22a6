"""`hotops results export`, against PyTorch's own reader of untuned files."""

import itertools
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.cuda import tunable

from hotops.ops.gemm.passes import GEMM, SCALED_GEMM
from hotops.tunableop.offline import Precision
from hotops.tunableop.reading import read
from hotops.tuner.entry import UNTUNED, Entry
from hotops.tuner.signature import Signature
from tests.support import DEVICE, needs_gpu, python
from tests.tunableop.support import LINEAR, PUBLIC, needs_public_files, write


class OnMeta(torch.overrides.TorchFunctionMode):
    """Stands in for the GPU, and notes each product's operands."""

    def __init__(self):
        super().__init__()
        self.products = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.linear:
            self.products.append(described(args[0], args[1].t(), args[2]))
        elif func in (torch.mm, torch.bmm):
            self.products.append(described(*args, None, tf32=args[0].dtype is torch.float32 and is_tf32()))
        return func(*args, **kwargs | {"device": "meta"} if "device" in kwargs else kwargs)

    def scaled(self, a, b, scale_a, scale_b, bias=None, out_dtype=None, output_dtype=None, **_):
        self.products.append(described(a, b, scale_a, scale_b, bias, out_dtype or output_dtype))


def is_tf32():
    return torch.backends.cuda.matmul.allow_tf32


def described(*args, tf32=False):
    """The stride of a batch is no part of TunableOp's key."""
    return [(x.dtype, tuple(x.shape), x.stride()[-2:]) if torch.is_tensor(x) else x for x in args], tf32


@pytest.fixture
def rebuilt(monkeypatch):
    """Gives the products that `tune_gemm_in_file` runs for a file."""
    for name in ("is_enabled", "tuning_is_enabled"):
        monkeypatch.setattr(tunable, name, lambda: True)

    def run(path):
        with monkeypatch.context() as patch, OnMeta() as device, warnings.catch_warnings():
            patch.setattr(torch.cuda, "current_device", lambda: 0)
            patch.setattr(torch.cuda, "set_device", lambda _: None)
            patch.setattr(torch, "_scaled_mm", device.scaled)
            patch.setattr(F, "scaled_mm", device.scaled)  # the reader's choice from 2.15
            warnings.simplefilter("error")
            with Precision.current()._replace(products=True).applied():  # it leaves TF32 as its last line has it
                tunable.tune_gemm_in_file(str(path))
        return device.products

    return run


def matrix(*shape, transposed=False, pad=0, dtype=torch.bfloat16):
    *batch, lines, width = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    tensor = torch.zeros(*batch, lines, width + pad, dtype=dtype)[..., :width]
    return tensor.mT if transposed else tensor


def recorded(path, *calls, problem=""):
    operators = [(GEMM if len(args) == 3 else SCALED_GEMM, args) for args in calls]
    texts = [(op, Signature.of(args, args[0].device, op.Args._fields).text()) for op, args in operators]
    entries = [
        Entry(op.name, f"{problem}, {i}", "", "", op.revision, UNTUNED, text) for i, (op, text) in enumerate(texts)
    ]
    return write(path, *(json.dumps(json.loads(each.line) | {"device": "", "libraries": ""}) for each in entries))


def test_pytorch_builds_the_same_operands_or_the_gemm_is_left_out(hotops, rebuilt, tmp_path, results_path):
    sizes = [(3, 5, 7), (20, 5, 7), (1, 5, 7), (3, 1, 7), (3, 5, 1)]
    flags, pads, kinds = (False, True), (0, 100), [((), False), ((), True), ((4,), False)]
    written = set()
    for i, case in enumerate(itertools.product(sizes, flags, flags, pads, pads, kinds)):
        (m, n, k), turn_a, turn_b, pad_a, pad_b, (batch, has_bias) = case
        a, b = matrix(*batch, m, k, transposed=turn_a, pad=pad_a), matrix(*batch, k, n, transposed=turn_b, pad=pad_b)
        bias = torch.zeros(n, dtype=a.dtype) if has_bias else None
        status, out, err = hotops("results", "export", recorded(tmp_path / f"{i}.jsonl", (a, b, bias)))
        if min(m, n, k) > 1 and (m < k or not pad_a + pad_b) and not (has_bias and turn_a == turn_b):
            assert status == 0, err
        if status:
            assert (out, "left out gemm(a=bfloat16[" in err) == ("", True)
            continue
        written.add(out.split("_")[0])
        expected = described(a, b, bias if min(n, k) > 1 else None)
        (product,) = rebuilt(write(tmp_path / "untuned.csv", out))
        assert without_idle_strides(product) == without_idle_strides(expected), case
    assert len(written) == 3


def without_idle_strides(product):
    """Those of axes of size 1."""
    return [
        x and (x[:2], [stride * (size > 1) for size, stride in zip(x[1][-2:], x[2], strict=False)]) for x in product[0]
    ]


@pytest.mark.parametrize("problem", ["tf32", "float32"])
def test_precision_is_exported(problem, hotops, rebuilt, tmp_path, results_path):
    a, b = matrix(3, 7, dtype=torch.float32), matrix(7, 5, dtype=torch.float32)
    recorded(results_path, (a, b, None), problem=problem)
    hotops("results", "export", "-o", tmp_path / "out.csv")
    assert rebuilt(tmp_path / "out.csv") == [described(a, b, None, tf32=problem == "tf32")]


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("bias", [None, torch.zeros(48), torch.zeros(48).half()])
@pytest.mark.parametrize("scales", [[(), ()], [(16, 1), (1, 48)]])
def test_scaled_gemms(scales, bias, out_dtype, hotops, rebuilt, tmp_path, results_path):
    a, b = matrix(16, 32, dtype=torch.float8_e4m3fn), matrix(32, 48, transposed=True, dtype=torch.float8_e5m2)
    args = a, b, *map(torch.ones, scales), bias, out_dtype
    recorded(results_path, (*args, True))
    hotops("results", "export", "-o", tmp_path / "out.csv")
    assert rebuilt(tmp_path / "out.csv") == [described(*args)]


def test_export_adds_each_gemm_once_and_names_what_it_leaves_out(hotops, tmp_path, results_path):
    x, weight = matrix(10, 40, dtype=torch.half), matrix(40, 24, transposed=True, dtype=torch.half)
    scattered = matrix(10, 80, dtype=torch.half)[:, ::2]
    calls = (x, weight), (scattered, weight), (x, x), (x.long(), weight.long())
    recorded(results_path, *((*each, None) for each in calls))
    status, out, err = hotops("results", "export", "--json")
    assert (status, json.loads(out), "make no GEMM" in err, "no name for its dtype" in err) == (0, [LINEAR], True, True)
    old = write(tmp_path / "old.csv", LINEAR.replace("Half", "float"))
    for added in (1, 0):
        assert json.loads(hotops("results", "export", "-o", old, "--json")[1])["added"] == added
    assert old.read_text().splitlines() == [LINEAR.replace("Half", "float"), LINEAR]


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_is_not_taken_for_a_file(name, hotops, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    untuned = write(tmp_path / "untuned.csv", LINEAR)
    assert hotops("results", "export", untuned, "-o", name) == (0, f"{LINEAR}\n", "")
    status, out, err = hotops("results", "merge", untuned, "-o", name)
    assert (status, out, "cannot go to standard output" in err) == (2, "", True)
    assert not (tmp_path / "-").exists()


@needs_public_files
def test_the_public_files_can_be_exported_for_another_pytorch(hotops, rebuilt, tmp_path):
    hotops("results", "export", *PUBLIC.glob("*.csv"), "-o", tmp_path / "out.csv")
    gemms = list(read(tmp_path / "out.csv").gemms.values())
    assert len(gemms) > 900
    for gemm, ((a, b, _), _) in zip(gemms, rebuilt(tmp_path / "out.csv"), strict=True):
        assert (a[1][-2:], b[1][-2:]) == ((gemm.a.rows, gemm.a.columns), (gemm.b.rows, gemm.b.columns))


@pytest.fixture
def exported(hotops, monkeypatch, tmp_path):
    monkeypatch.setenv("HOTOPS_MODE", "record")
    x, weight, bias = (torch.ones(shape, device=DEVICE).half() for shape in ((10, 40), (24, 40), (24,)))
    for args in ((x, weight.t(), None), (x, weight.t(), bias), (x.repeat(3, 1, 1), weight.repeat(3, 1, 1).mT, None)):
        GEMM(*args)
    assert hotops("results", "export", "-o", tmp_path / "untuned.csv")[0] == 0
    return tmp_path / "untuned.csv"


def test_what_a_program_recorded_is_exported(exported):
    batched = "GemmStridedBatchedTunableOp_Half_TN,tn_24_10_40_B_3_ld_40_40_24"
    assert exported.read_text().splitlines() == [LINEAR, LINEAR.replace("Gemm", "GemmAndBias"), batched]


@needs_gpu
def test_pytorch_tunes_an_exported_file(exported, tmp_path):
    script = f"""
from torch.cuda import tunable
tunable.enable()
tunable.set_filename({str(tmp_path / "tuned.csv")!r})
tunable.tune_gemm_in_file({str(exported)!r})
for op, params, *_ in tunable.get_results():
    print(op, params, sep=",")
"""
    run = python("-c", script, PYTORCH_TUNABLEOP_MAX_TUNING_ITERATIONS="1")
    assert sorted(run.stdout.splitlines()) == sorted(exported.read_text().splitlines()), run.stderr
