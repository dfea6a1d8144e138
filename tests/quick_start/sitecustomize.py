"""On the PYTHONPATH of every command that a test starts. Collecting garbage is a third of importing torch."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # so that exiting does not walk through every object
