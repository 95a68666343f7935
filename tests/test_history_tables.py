import csv
import io
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import unlock
from hypothesis import given, settings
from hypothesis import strategies as st
from study_problems import TESTS, assays, trials

import bayesmeta as bm

RESULTS = [("A", 0.5), ("B", -1.25), ("Café", 1234.5), ("A", 2), ("B", 0.125)]


def measured(labels=("A", "B", "Café"), shape=()):
    return bm.Problem(
        lambda: pyro.sample("mean", dist.Normal(0.0, 1.0)),
        lambda mean, _: pyro.sample("y", dist.Normal(mean, 1.0).expand(shape).to_event(len(shape))),
        labels,
        decisions=[-1, 1],
        utility=lambda mean, sign: mean * sign,
    )


MEASURED = measured()


def read(text, problem=MEASURED, **options):
    return bm.History.read_csv(io.StringIO(text, newline=""), problem, **options)


def test_the_samples():
    assert bm.History.read_csv(TESTS / "fixtures" / "results.csv", MEASURED) == RESULTS
    assert bm.History.read_csv(TESTS / "fixtures" / "assays_from_a_spreadsheet.csv", assays()) == [
        (("assay", 0), {"yield": 0.5, "wells": [1.25, -2]}),
        (("assay", 1), {"yield": -0.15, "wells": [0, 1234.5]}),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcomputation,outcome\r\nA,0.5\r\nB,-1250\r\n",
        "sep=;\nComputation;OUTCOME\nA;0,5\nB;-1.250\n",
        'Results of 5" wafers, March\n\n computation , outcome \n A , 0.5 \n,\n\nB,"-1,250"\n,\n',
        "outcome\tcomputation\r50%\ta\r−1 250\t'B'\r",
        ",computation,outcome,,\n0,A,.5,,\n,computation,outcome,,\n1,B,-1.25E+03",
        '"computation";"outcome"\n"A";"0.5"\n"B";"-1\'250"\n',
    ],
)
def test_files_as_spreadsheets_save_them(text):
    assert read(text) == [("A", 0.5), ("B", -1250)]


def test_an_accent_may_be_a_character_of_its_own():
    assert read("computation,outcome\nCafe\u0301,1") == [("Café", 1)]


def test_an_ambiguous_number_is_not_guessed():
    assert read("computation;outcome\nA;1,250") == read("computation,outcome\nA,1.250") == [("A", 1.25)]
    for text, decimal in [('computation,outcome\nA,"1,250"', "."), ("computation;outcome\nA;1.250", ",")]:
        with pytest.raises(bm.HistoryError, match="Line 2.*could be.*decimal="):
            read(text)
        assert read(text, decimal=decimal) == [("A", 1250)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("C,3", "'C' is not among"),
        (",3", "computation is missing"),
        ("A,", "outcome is missing"),
        ("A,#DIV/0!", "'#DIV/0!' can't be read"),
        ("A,nan", "'nan' can't be read"),
        ("A,1e999", "not finite"),
        ("A,0,5", "past the last column"),
        ('A,"[1, 2]"', "wrong form"),
        ("A,21", "21 is impossible"),
        ("A,0.7", "0.7 is impossible"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message):
    with pytest.raises(bm.HistoryError, match=f"Line 6 .*{message}.*Nothing was imported"):
        read(f'Title\ncomputation,outcome\nA,"3\n"\n\n{row}\nB,4\n', trials())


def test_a_row_that_was_not_available_is_named():
    assert read("computation,outcome\nunlock,\nlook,-1\n", unlock()) == [("unlock", None), ("look", -1)]
    with pytest.raises(bm.HistoryError, match="Line 2.*'look' is not among"):
        read("computation,outcome\nlook,1\n", unlock())
    with pytest.raises(bm.HistoryError, match="Line 3.*already run"):
        read("computation,outcome\nA,1\nA,2\n", trials(repeat=False))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("A,1\nB,2\n", "no header"),
        ("computation,score\nA,1\n", "no column 'outcome'"),
        ("computation,outcome,Outcome\nA,1,2\n", "More than one column"),
        ('computation,outcome,note\nA,1,"5 inch\nB,2,\n', "Line 2.*quote"),
    ],
)
def test_a_bad_table_is_refused(text, message):
    with pytest.raises(bm.HistoryError, match=message):
        read(text)


def test_another_encoding_must_be_named(tmp_path):
    (path := tmp_path / "results.csv").write_text("computation,outcome\nCafé,1\n", "cp1252")
    with pytest.raises(bm.HistoryError, match="encoding="):
        bm.History.read_csv(path, MEASURED)
    assert bm.History.read_csv(path, MEASURED, encoding="cp1252") == [("Café", 1)]


def test_frames():
    frame = pd.DataFrame({" Computation": [0, None, 1], "Outcome": [1.5, np.nan, "2,5"]}, index=[7, 8, 9])
    assert repr(bm.History.from_frame(frame, measured([0, 1]))) == "History([(0, 1.5), (1, 2.5)])"
    assert bm.History.from_frame(frame.set_index(" Computation"), measured([0, 1])) == [(0, 1.5), (1, 2.5)]
    with pytest.raises(bm.HistoryError, match="Row 9 .*is not among"):
        bm.History.from_frame(frame, measured([0]))
    with pytest.raises(bm.ArgumentError, match="from_frame"):
        bm.Study(MEASURED, bm.Budget(1), history=frame)
    parts = {"computation": [("assay", 1)], "outcome.yield": [1.0], "outcome_wells": [np.array([2.0, 3.0])]}
    expected = [(("assay", 1), {"yield": 1, "wells": [2, 3]})]
    assert bm.History.from_frame(pd.DataFrame(parts), assays()) == expected
    assert read(pd.DataFrame(parts).to_csv(), assays()) == expected


@pytest.mark.parametrize(
    ("problem", "steps"),
    [
        (MEASURED, RESULTS),
        (MEASURED, [("A", 1.234), ("B", 1e-300), ("A", 0.1 + 0.2)]),
        (MEASURED, []),
        (unlock(), [("unlock", None), ("look", 1)]),
        (assays(), [(("assay", 1), {"yield": -0.1, "wells": [1 / 3, 2.0]})]),
        (measured(shape=(2, 2)), [("A", torch.eye(2))]),
        (measured([1, "1", "a", "A", " a", "", "None", (1,), "(1,)", -3, "computation"]), None),
    ],
)
def test_an_export_reads_back_equal(tmp_path, problem, steps):
    history = bm.History([(c, 0.5) for c in problem.computations] if steps is None else steps)
    history.to_csv(tmp_path / "results.csv")
    assert bm.History.read_csv(tmp_path / "results.csv", problem) == history
    assert bm.History.from_frame(history.to_frame(), problem) == history


@settings(max_examples=40)
@given(st.lists(st.text("=+-@\t\r\n ;,'\"\\a1é", max_size=5), min_size=1, max_size=6, unique=True))
def test_no_label_becomes_a_formula(texts):
    labels = [*texts, "=SUM(A1:A9)", ("=a", texts[0])]
    history, file = bm.History((label, 1.0) for label in labels), io.StringIO(newline="")
    history.to_csv(file)
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(file.getvalue().splitlines(), delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert read(file.getvalue(), measured(labels)) == history


def test_histories_that_share_steps_stay_immutable():
    root = bm.History([("A", 1)])
    left, right = root.then("A", 2), root.then("B", 3)
    again = left[:1].then("B", 4)
    assert (root, left[1:], right[1:], again[1:]) == ([("A", 1)], [("A", 2)], [("B", 3)], [("B", 4)])
    assert root[-1] == ("A", 1) and pickle.loads(pickle.dumps(root)) == root
    with pytest.raises(IndexError):
        root[1]
