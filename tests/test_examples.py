"""The launch scripts for GPUs, as far as they go without any: stand-ins replace torchrun and Slurm."""

import os
import sys
from pathlib import Path

import pytest
from support import launch, planned

STAND_INS = {
    # It keeps its arguments and the layout, which the script may remove.
    "torchrun": """printf '%s\\n' "$@" > "$RUN/arguments"
        while [ "$1" != --hetero-config ]; do shift; done; cp "$2" "$RUN/layout.yaml" """,
    # The time limit nears once the job has started, and the job ends when it is asked to.
    "srun": """shift; "$@"; kill -USR1 $PPID; until [ -e "$RUN/stop" ]; do sleep 0.05; done; rm "$RUN/stop" """,
    "scontrol": """echo "scontrol $*" """,
}


@pytest.mark.parametrize(("script", "ranks"), [("llama2_7b_tp4_2_2.sh --vocab-size 32000", 8), ("slurm.sh", 24)])
def test_a_gpu_example_passes_a_dry_run(tmp_path, script, ranks):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nset -e\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = f"bash examples/{script} --mock-data --tokenizer-type NullTokenizer"
    status, output = launch(command, PATH=path, RUN=str(tmp_path), SLURM_JOB_ID="7")
    assert status == 0, output
    assert ("scontrol requeue 7" in output) == (script == "slurm.sh")
    arguments = (tmp_path / "arguments").read_text().splitlines()
    flags = arguments[arguments.index("--hetero-config") + 2 :]
    assert planned([*flags, "--hetero-config", str(tmp_path / "layout.yaml")]).layout.world_size == ranks
