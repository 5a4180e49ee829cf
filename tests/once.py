"""A costly set-up that all of pytest-xdist's workers share."""

import fcntl
import os
import pickle
import tempfile
from pathlib import Path


def once(tmp_path_factory, make):
    """What `make(folder)` returns. The first worker to ask calls it, and the others wait for its result."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    result = root / f"{make.__name__}.result"
    with result.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            result.write_bytes(pickle.dumps(make(Path(tempfile.mkdtemp(dir=root)))))
        return pickle.loads(result.read_bytes())
