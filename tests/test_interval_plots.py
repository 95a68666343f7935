"""The plot behind `Values.plot` and `Evaluation.plot` shows what the numbers say."""

import math

import pytest
from matplotlib.figure import Figure

import bayesmeta as bm

pytestmark = pytest.mark.filterwarnings("error")


def plotted(**estimates):
    return bm.Values(estimates, "myopic VOC", dict.fromkeys(estimates, 1.0)).plot(Figure().subplots())


def test_bars_span_two_standard_errors_and_the_best_is_marked():
    ax = plotted(a=bm.Estimate(1.0, 0.25), b=bm.Estimate(3.0, 0.5))
    spans = [bars.get_segments()[0][:, 0].tolist() for _, _, (bars,) in ax.containers]
    assert spans == [[0.5, 1.5], [2.0, 4.0]]
    assert [point.get_marker() for point, _, _ in ax.containers] == ["o", "D"]
    assert "two standard errors" in ax.get_xlabel()


def test_exact_values_claim_no_bars_and_infinite_ones_are_written_out():
    ax = plotted(a=bm.Estimate(0.0, exact=True), b=bm.Estimate(-math.inf, exact=True))
    assert "bars" not in ax.get_xlabel()
    assert [text.get_text() for text in ax.texts] == ["-inf"]


def test_nothing_affordable_plots_without_a_warning():
    assert not plotted().containers
