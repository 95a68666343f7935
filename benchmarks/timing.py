"""CPU time and peak memory of a call."""

import re
import time
from pathlib import Path


def timed(function, repeats=1):
    """The last result of `function()`, and the least CPU time that it took."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        result = function()
        times.append(time.process_time() - started)
    return result, min(times)


def measured(function):
    """`timed`, with the process's peak resident memory during the call, in GB. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")
    result, seconds = timed(function)
    return (
        result,
        seconds,
        int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20,
    )
