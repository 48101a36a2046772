"""The suite of `minibert check`: comparisons of a device with unaccelerated results on the CPU, and timings."""
