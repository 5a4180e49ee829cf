"""Speed and memory beside other implementations, the peers, measured side by side in one run.

`megasp benchmark` times training: `cases.py` has the workloads, `peers.py` PyTorch's own trainers, and `race.py` the
timing. `megasp benchmark-io` times the work around training, with one `io_` file for each case.
"""

__all__: list[str] = []
