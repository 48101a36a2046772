"""Whether the difference between two settings exceeds the variation between their seeds."""

import math
import statistics
from collections.abc import Sequence

SIGNIFICANCE_LEVEL = 0.05


def compute_p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the two-sided p-value of Student's t-test for two samples of the same size, which is at least 2."""
    count = len(first)
    difference = abs(statistics.mean(first) - statistics.mean(second))
    standard_error = math.sqrt((statistics.variance(first) + statistics.variance(second)) / count)
    # There are 2 * count - 2 degrees of freedom. For an even number, the distribution function is a finite series.
    angle = math.atan2(difference, standard_error * math.sqrt(2 * count - 2))
    term = math.sin(angle)
    central_probability = 0.0
    for index in range(1, count):
        central_probability += term
        term *= math.cos(angle) ** 2 * (2 * index - 1) / (2 * index)
    return max(1 - central_probability, 0.0)
