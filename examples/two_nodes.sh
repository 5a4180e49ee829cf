#!/usr/bin/env bash
# Two unlike nodes on one machine, on CPUs. The small node is the first to torchrun, and still gets the last stage.
set -euo pipefail
here=$(dirname "$0")
export OMP_NUM_THREADS=1

node() {  # Its number, its processes and its device type.
    torchrun --nnodes 2 --node-rank "$1" --nproc-per-node "$2" --master-addr 127.0.0.1 --master-port "${PORT:-29511}" \
        "$here/../pretrain_gpt.py" --hetero-config "$here/layouts/two_nodes.yaml" --hetero-current-device-type "$3" \
        --sequence-parallel --num-layers 4 --hidden-size 128 --num-attention-heads 4 \
        --seq-length 128 --max-position-embeddings 128 --mock-data --tokenizer-type NullTokenizer --vocab-size 1000 \
        --micro-batch-size 2 --global-batch-size 8 --train-iters 20 --lr 1e-3 --log-interval 5 --eval-iters 0
}

node 1 2 big &
node 0 1 small
wait $!
