#!/usr/bin/env bash
# `sbatch examples/slurm.sh FLAGS`, from the checkout: Llama 3 8B on two partitions, until it is done.
# Change the partitions' names to yours. FLAGS give data and a tokenizer.
#SBATCH --job-name=megasp --time=04:00:00 --requeue --open-mode=append --signal=B:USR1@600
#SBATCH --partition=h100 --nodes=1 --ntasks-per-node=1 --gpus-per-node=8 --exclusive
#SBATCH hetjob
#SBATCH --partition=a100 --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --time=04:00:00
set -euo pipefail
run=${RUN:-runs/llama3_8b}
MASTER_ADDR=$(hostname)
export MASTER_ADDR
mkdir -p "$run"
rm -f "$run/stop"

# Ten minutes before the time limit, ask for a last save. A file does that, because torchrun kills its ranks 30 seconds
# after a signal, and a large save takes longer.
stopped=
trap 'stopped=yes; touch "$run/stop"' USR1

srun --het-group=0,1 bash examples/llama3_8b_h100_a100.sh \
    --save "$run/checkpoints" --load "$run/checkpoints" --save-interval 500 --async-save --most-recent-k 3 \
    --stop-file "$run/stop" "$@" &
job=$!
wait $job || { [ "$stopped" ] && wait $job; }  # The signal ends the first wait.

if [ "$stopped" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
