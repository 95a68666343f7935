"""The comparison and calibration scripts run, and calibration can fail."""

import bayesmeta as bm
from inference import calibrate, compare
from models import working_memory

problem = working_memory.problem


def test_smc_is_calibrated():
    infer = lambda history, seed: bm.infer(problem, history, particles=512, seed=seed)
    assert calibrate.p_value(calibrate.ranks(problem, infer, 40, 4, seed=0)) > 1e-3


def test_counting_the_data_twenty_times_is_not():
    infer = lambda history, seed: bm.infer(problem, list(history) * 20, particles=512, seed=seed)
    assert calibrate.p_value(calibrate.ranks(problem, infer, 25, 4, seed=0)) < 1e-3


def test_the_comparison_says_which_methods_apply(capsys):
    compare.main(["oil_wildcatter"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows if row[1] == "does"] == ["nuts", "svi"]
    assert float(rows[1][2]) < 0.1
