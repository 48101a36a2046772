"""Measurement of the peak memory use of this process."""

import sys
from pathlib import Path


def get_peak_megabytes() -> int | None:
    """Return the peak resident set size of this process in MB, or None on Windows."""
    if sys.platform == "linux":  # on Linux, getrusage includes the peak of the parent process
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20
    return None
