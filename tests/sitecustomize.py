"""Loaded by the processes that the tests start. Collecting less often makes importing PyTorch a fifth quicker."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
