"""Who asked for a pending step, so that `run` can tell work in progress from what a crash left behind."""

import hashlib
import os
import platform
import threading

_MACHINE = hashlib.sha256(platform.node().encode()).hexdigest()[:8]


def current() -> str:
    """This machine, process and thread."""
    return f"{_MACHINE}:{os.getpid()}:{threading.get_ident()}"


def is_elsewhere(worker: str) -> bool:
    """Whether `worker` is another thread or process that may still report back."""
    machine, process, thread = worker.split(":")
    if machine != _MACHINE:
        return True
    if int(process) == os.getpid():
        return worker != current() and any(other.ident == int(thread) for other in threading.enumerate())
    if os.name != "posix":  # where signal 0 is not a harmless question
        return True
    try:
        os.kill(int(process), 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
