import os

from hypothesis import settings

# Every run draws the same examples. `--hypothesis-profile explore` draws new ones, and more.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("explore", deadline=None, database=None, max_examples=500)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")
