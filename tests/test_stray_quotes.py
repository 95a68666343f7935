"""A file with stray quotes gives the right rows or an error that names a line. Proper quotes always read."""

import ast
import csv
import io
import itertools
import random
import re
import warnings

import pytest
from examples import unlock
from test_history_tables import measured, read

import bayesmeta as bm
from bayesmeta.core.cells import literal
from bayesmeta.core.records import Splitter

ARMS = measured(range(3))
STRAYS = ['"', ' " ', '""', '"""', '"unclosed', '5"', '5" screen', '"quoted" word', 'a "b" c', '"5 x 7"']
NOTES = ["slow, hot", "one\ntwo", 'a 5" screen;\r\n"b", c\t|', "\nfirst, second\n", "tried 1,\nthen 2, or so", '"', ","]


def steps(count):
    return [(n % 3, n + 10) for n in range(count)]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ('computation,outcome,note\n0,0.5,rerun\n1,0.7,"\n2,0.9,"\n0,0.1,fine\n', 3),
        ('computation,outcome,note\n0,0.5,"unclosed\n1,0.7,\n2,0.9,5" screen\n', 2),
        ('Title "\n\ncomputation;outcome;note\r0;0,5;"unclosed\r1;0,7;5"\r', 4),
        ('note|computation|outcome\n"|0|0.5\n"|0|0.5\n', 2),  # the same result twice
        ('computation\tnote\toutcome\n0\t"a\t0.5\n1\t5"\t0.7\n', 2),
        ('computation,outcome\n0,"\n1,"\n', 2),  # "1," is a number
        ('computation,outcome\n0,"5\n1,700"\n', 2),
        ('computation,outcome,note\n0,0.5,"\n7,oops,"\n', 2),  # a bad row is not lost either
        ('computation;outcome;note\n0;5;"a\n1;1.250;5"\n', 2),  # nor one whose number is ambiguous
        ('computation,who,where,outcome,day\n0,a,b,0.5,1\n1,",",0.7,2\n', 3),  # the day would be the outcome
        ('computation,note,outcome,day\n0,"a,10",2\n', 2),
        ('"who,size 5",computation,outcome,note\n,0,1,10,\n', 1),
        ('computation,outcome,"note\n0,0.5,5"\n1,0.7,\n', 1),
        ('computation,"outcome\n0,0.5"\n', 1),
        ('"note,computation,outcome\n5",0,0.5\n', 1),
        ('computation,outcome,a,b\n0,0.5,"x\ny","z\n', 3),
        ('computation,outcome\n0,"1"5\n', 2),
    ],
)
def test_quotes_that_would_hide_a_result_are_refused(text, line):
    with pytest.raises(bm.HistoryError, match=f"^Line {line} .*(?s:.*)Nothing was imported"):
        read(text, ARMS)


def test_a_swallowed_row_may_be_one_that_the_row_above_unlocks():
    with pytest.raises(bm.HistoryError, match="Line 2 .*line 3, which reads as a row"):
        read('computation,outcome,note\nunlock,,"a\nlook,1,5"\n', unlock())


@pytest.mark.parametrize(
    "text",
    [
        'computation,outcome,note\n0,10,5" screen\n1,11,"quoted" word\n',
        '"Trial of 5\n"\ncomputation,outcome,size (")\n0,10,\n1,11,""\n',
        'computation,"note\n(free, text)",outcome\n0,"slow, 3\nor more",10\n1,"x,1,y",11\n',
        'Title\nday,"lot\nnumber",computation,outcome,note\n1,2,0,10,\n1,2,1,11,\n',
        'outcome,"free\ntext\n(any)",computation\n10,,0\n11,,1\n',
        '"Trial\ncomputation,outcome,size 5"\n0,10,\n1,11,\n',
        'computation,outcome,note\n0,"10,0"\n1,"11,0",\n',
        'a,computation,outcome,b\n"w\nx",0,10,"y\nz"\n"\n",1,11\n',
        'computation,outcome,note,who\n0,"10,0",first\n1,11,"a, b"\n',
        'who,note,outcome,computation,day\nme,"one\ntwo",10,0,1\nme,,11,1,2\n',
    ],
)
def test_harmless_quotes_read(text):
    assert read(text, ARMS) == steps(2)


def table(rng, notes, days=range(3)):
    """The header and rows of a table with its columns in any order, and notes drawn from `notes`."""
    columns = rng.sample(["computation", "outcome", "day", "note", "who"], 5)
    expected = steps(rng.randint(1, 5))
    rows = [
        {"computation": c, "outcome": y, "day": rng.choice(days), "note": rng.choice(notes), "who": rng.choice(notes)}
        for c, y in expected
    ]
    return [columns, *([str(row[column]) for column in columns] for row in rows)], expected


def test_stray_quotes_never_lose_or_change_a_row():
    rng, outcomes = random.Random(0), []
    for _ in range(1500):
        rows, expected = table(rng, [*STRAYS, "", "", "fine", "fine"])
        if rng.random() < 0.3:  # and one more, in any cell
            row, place = rng.choice(rows), rng.randrange(5)
            row[place] = rng.choice(['"{}', '{}"']).format(row[place])
        text = rng.choice(["\n", "\r\n", "\r"]).join(map(rng.choice(",;\t|").join, rows)) + rng.choice(["", "\n"])
        try:
            assert read(text, ARMS) == expected, text
            outcomes.append("read")
        except bm.HistoryError as error:
            assert re.match(r"Line \d+ ", str(error)), text
            outcomes.append("refused")
    assert min(map(outcomes.count, ("read", "refused"))) > 200


def test_properly_quoted_notes_always_read():
    rng = random.Random(0)
    for _ in range(500):
        rows, expected = table(rng, [*NOTES, *STRAYS], ["Mon"])  # with numbers, a note's line could read as a row
        file, quoting = io.StringIO(newline=""), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting).writerows(rows)
        assert read(file.getvalue(), ARMS) == expected, file.getvalue()


def test_cells_are_those_that_the_csv_module_wrote():
    rng = random.Random(0)
    for _ in range(500):
        rows = [["".join(rng.choices('a,"\n\r', k=rng.randrange(5))) for _ in range(3)] for _ in range(3)]
        csv.writer(file := io.StringIO(newline="")).writerows(rows)
        assert [record.cells for record in Splitter(",", "").records(file.getvalue(), 1)] == [*rows, [""]]


def test_a_long_cell_needs_no_process_wide_setting(monkeypatch):
    monkeypatch.delattr(csv, "field_size_limit")
    assert read(f'computation,outcome,note\n0,10,"{"long, " * 10**5}"', ARMS) == steps(1)


def test_literals_are_pythons_own_without_its_warnings():
    pieces = ["1", "'", '"', "\\", "d", "in", " or ", "101", "n", ",", "if"]
    texts = ["".join(text) for length in range(5) for text in itertools.product(pieces, repeat=length)]

    def parsed(text):
        try:
            return ast.literal_eval(text.strip())
        except (SyntaxError, ValueError):
            return text

    with warnings.catch_warnings(action="ignore"):
        expected = list(map(parsed, texts))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert list(map(literal, texts)) == expected
    assert not caught
