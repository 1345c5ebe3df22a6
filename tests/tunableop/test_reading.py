import csv
import io

import pytest
import torch

from hotops.tunableop.gemm import Gemm
from hotops.tunableop.reading import is_tunableop, read
from tests.tunableop.support import BATCHED, HEADER, LINEAR, PUBLIC, SCALED, TAIL, needs_public_files, write

LINES = [
    *HEADER,
    f"{LINEAR},Gemm_Rocblas_-77,0.0125,{TAIL}",
    f"{BATCHED},Default,inf",
    f"{SCALED},Gemm_Hipblaslt_3,1.5e-05",
    "GemmAndBiasTunableOp_c10::complex<float>_NN,nn_3_4_5,Default",
]


def saved(lines, pad=0, decimal=".", **dialect):
    """As a spreadsheet would."""
    rows = [line.split(",") for line in lines]
    text = io.StringIO()
    for row in rows:
        row[3:4] = [cell.replace(".", decimal) for cell in row[3:4]]
        csv.writer(text, **dialect).writerow(row + [""] * pad)
    return text.getvalue()


COPIES = {
    "crlf": lambda lines: saved(lines).encode(),
    "cr": lambda lines: saved(lines, lineterminator="\r").encode(),
    "bom": lambda lines: saved(lines).encode("utf-8-sig"),
    "utf-16, tabs": lambda lines: saved(lines, delimiter="\t").encode("utf-16"),
    "quotes": lambda lines: saved(lines, quoting=csv.QUOTE_ALL, pad=2).encode("utf-8-sig"),
    "semicolons": lambda lines: ("sep=;\n" + saved(lines, delimiter=";", decimal=",", pad=2)).encode(),
    "quoted decimal commas": lambda lines: saved(lines, decimal=",").encode(),
    "trailing separators": lambda lines: saved(lines, pad=3).encode(),
    "empty rows": lambda lines: '\n,,,\n;;\n"",""\n \n'.join(["", *lines, ""]).encode(),
    "an empty column": lambda lines: "".join(f",{line}\n" for line in lines).encode(),
    "one cell": lambda lines: "".join(f'"{line}";;\n' for line in lines).encode(),
    "joined": lambda lines: b"".join(f"{line}\n".encode("utf-8-sig") for line in lines),
    "no last newline": lambda lines: "\n".join(lines).encode(),
}


def lines_of(path):
    assert is_tunableop(path)
    file = read(path)
    assert file.faults == {}
    return [f"Validator,{each.name},{each.value}" for each in file.validators] + [row.line for row in file.rows]


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("lines", [LINES, [LINEAR, f"{BATCHED},{TAIL}", SCALED]], ids=["results", "untuned"])
def test_a_saved_copy_reads_the_same(lines, copy, tmp_path):
    (tmp_path / "copy").write_bytes(COPIES[copy](lines))
    assert lines_of(tmp_path / "copy") == lines


@needs_public_files
def test_the_public_files_and_their_copies_are_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.14.0")
    paths = sorted(PUBLIC.glob("*.csv"))
    assert paths
    for path in paths:
        lines = path.read_text().splitlines()
        assert lines_of(path) == lines
        for copy in COPIES.values():
            (tmp_path / "copy").write_bytes(copy(lines))
            assert lines_of(tmp_path / "copy") == lines
        for row, gemm in read(path).gemms.items():
            assert gemm.nbytes < 8 << 30
            assert gemm.fields == row.key or "_ld_" not in row.params


CUDA_SCALED = (
    "tn_48_16_32_ld_32_32_48_a_Float8_e5m2_b_Float8_e4m3fn_c_BFloat16"
    "_as_Float_bs_Float_ast_1_bst_1_dscale_0_fast_0_bias_BFloat16"
)


@pytest.mark.parametrize(
    ("version", "hip", "is_cuda_form"),
    [
        ("2.14.1+cu130", None, False),
        ("2.15.0+cu132", None, True),
        ("2.15.0a0+git1", None, True),
        ("2.15.0", "7", False),
    ],
)
def test_a_scaled_gemm_is_read_in_either_form_and_written_in_this_pytorchs(version, hip, is_cuda_form, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.version, "hip", hip)
    op, params = SCALED.split(",")
    gemm = Gemm.parse(op, params)
    assert Gemm.parse(op, CUDA_SCALED) == gemm
    assert gemm.fields == (op, CUDA_SCALED if is_cuda_form else params)
    assert Gemm.parse(op, CUDA_SCALED.replace("fast_0", "fast_1")).fast_accum


@pytest.mark.parametrize("change", [("ast_1_bst_1", "ast_3_bst_3"), ("bst_1", "bst_0"), ("dscale_0", "dscale_1")])
def test_other_scalings_are_not_taken_for_ours(change):
    with pytest.raises(ValueError, match="not scaled by one factor"):
        Gemm.parse(SCALED.split(",")[0], CUDA_SCALED.replace(*change))


@pytest.mark.parametrize("leads", ["_ld_40_40_24", ""])
def test_sizes_are_in_pytorchs_terms(leads):
    gemm = Gemm.parse("GemmTunableOp_Half_TN", f"tn_24_10_40{leads}")
    x, weight = torch.empty(10, 40), torch.empty(24, 40)
    assert gemm.sizes == {"m": 10, "n": 24, "k": 40}
    assert (gemm.a.strides(None), gemm.b.strides(None)) == (x.stride(), weight.t().stride())


def test_a_batch_that_fits_between_two_rows_lies_there():
    heads = torch.empty(1000, 12, 64).transpose(0, 1)
    gemm = Gemm.parse("GemmStridedBatchedTunableOp_Half_NN", "nn_32_1000_64_B_12_ld_40_768_32")
    assert (gemm.a.strides(12), gemm.b.strides(12)) == (heads.stride(), torch.empty(12, 64, 40)[..., :32].stride())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("op,params,solution,ms", "'op' is not one of TunableOp's operators"),
        ("<<<<<<< HEAD", "not one of TunableOp's operators"),
        ("___", "not one of TunableOp's operators"),
        ("GemmTunableOp_Half,tn_2_2_2", "not of the form GemmTunableOp_TYPE_TN"),
        ("GemmTunableOp_Quarter_TN,tn_2_2_2", "type 'Quarter' is unknown"),
        ("GemmTunableOp_Half_TN", "parameters '' are not"),
        ("GemmTunableOp_Half_TN,tn_2_x_2", "parameters 'tn_2_x_2' are not"),
        ("GemmTunableOp_Half_TN,tn_2_2_2_ld_2", "parameters"),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_2_2_2", "B_BATCH"),
        ("GemmTunableOp_Half_TN,nn_2_2_2", "layout TN"),
        ("GemmTunableOp_Half_TN,tn_2_0_2", "size 0 is not positive"),
        ("GemmTunableOp_Half_TN,tn_2_-3_2", "size -3 is not positive"),
        ("GemmTunableOp_Half_TN,tn_4_4_8_ld_7_8_4", "leading dimension of 7"),
        ("GemmTunableOp_Half_TN,tn_2_99999999999_2", "too large"),
        pytest.param(f"GemmTunableOp_Half_TN,tn_2_{'9' * 5000}_2", "too large", id="5000 digits"),
        ("GemmTunableOp_Half_TN,tn_2000000_2000000_1", "7.28 TiB"),
        ("GemmTunableOp_Half_TN,tn_9999_2_2_ld_2000000000_2_9999", "TiB"),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_64_64_64_B_2000000000", "TiB"),
        (f"{LINEAR},,0.5", "solution '' is not a name"),
        (f"{LINEAR},0.5", "solution '0.5' is not a name"),
        (f"{LINEAR},Remarks", "solution 'Remarks'"),
        (f"{LINEAR},default,0.5", "solution 'default'"),
        (f"{LINEAR},Default.,0.5", "solution 'Default.'"),
        (f"{LINEAR},Default,#NUM!", "time '#NUM!'"),
        (f"{LINEAR},Default,-1", "time '-1'"),
        (f"{LINEAR},Default,0,125", "split in two"),
        (f"{LINEAR};Default;1.234,5".replace(",", ";", 1), "time '1.234,5'"),
        (f"{LINEAR},Default,0.5{LINEAR},Default,0.5", "time '0.5Gemm"),
        (f'{LINEAR},"Default,0.5', "solution 'Default,0.5'"),
        ("0.5,Default,tn_2_2_2,GemmTunableOp_Half_TN", "columns are not in PyTorch's order"),
        ("Validator,PT_VERSION", "a name and a value"),
        pytest.param("x" * 200_000, "limit", id="long"),
    ],
)
def test_a_bad_line_is_named_and_spoils_no_other(line, cause, tmp_path):
    file = read(write(tmp_path / "file", LINEAR, "", line, BATCHED))
    assert ([row.number for row in file.gemms], list(file.faults)) == ([1, 4], [3])
    assert cause in file.faults[3]
    assert len(file.faults[3]) < 200


def test_a_result_that_was_cut_short_is_no_untuned_problem(tmp_path):
    (tmp_path / "file").write_text(f"{HEADER[0]}\nGemmTunableOp_Half_TN,tn_24_10_4")
    assert read(tmp_path / "file").faults == {2: "it is cut short"}


@pytest.mark.parametrize(("time", "faults"), [(",0.5", {3: "it is cut short"}), ("", {})])
def test_a_solution_that_was_cut_short_is_not_taken_for_another(time, faults, tmp_path):
    (tmp_path / "file").write_text(f"{HEADER[0]}\n{BATCHED},Gemm_Rocblas_2134{time}\n{LINEAR},Gemm_Rocblas_21")
    file = read(tmp_path / "file")
    assert (file.faults, len(file.rows)) == (faults, 2 - len(faults))


@pytest.mark.parametrize(
    ("name", "text", "is_theirs"),
    [
        ("untuned0.csv", "", True),
        ("results.jsonl", "", False),
        ("results.jsonl", f"A title\n{LINEAR}\n", True),
        ("turned.csv", "tn_2_2_2,GemmTunableOp_Half_TN\n", True),
        ("losses.csv", "step,loss\n1,0.5\n", False),
        ("ours.csv", f'{{"hotops_format": 1}}\n{LINEAR}\n', False),
    ],
)
def test_the_kind_of_a_file(name, text, is_theirs, tmp_path):
    (tmp_path / name).write_text(text)
    assert is_tunableop(tmp_path / name) == is_theirs
