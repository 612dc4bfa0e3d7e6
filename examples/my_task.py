import numpy as np

import tidxflow


class RunningMaximum(tidxflow.Task):
    """At each position, the largest digit so far."""

    def vocabulary(self):
        return list("0123456789")

    def example(self, rng, size):
        digits = rng.integers(10, size=size)
        return digits, np.maximum.accumulate(digits)
