"""The time that a call spends in the native engine."""

import cProfile
import re

from quasisum import _native

# cProfile labels a native method "<method 'run' of 'quasisum._native.Engine' objects>".
NATIVE_CLASS_NAMES = [name for name, value in vars(_native).items() if isinstance(value, type)]
NATIVE_METHOD_PATTERN = re.compile(rf"<method .* of '(.*\.)?({'|'.join(NATIVE_CLASS_NAMES)})'")


def measure_engine_seconds(call, timer):
    """Return the seconds of `timer` that `call` spends in methods of the extension's classes.

    The extension's functions, such as the sort of a table's rows, do not count.
    """
    profile = cProfile.Profile(timer)
    profile.runcall(call)
    seconds = [
        entry.totaltime
        for entry in profile.getstats()
        if isinstance(entry.code, str) and NATIVE_METHOD_PATTERN.match(entry.code)
    ]
    if not seconds:
        raise RuntimeError(f"the profile has no call of a method of {NATIVE_CLASS_NAMES}")
    return sum(seconds)
