#!/usr/bin/env bash
# Llama 3 8B on one node of H100s and two of A100s. Run this on all three, with MASTER_ADDR naming any one of them.
# Arguments are further flags: give data and a tokenizer, or --mock-data --tokenizer-type NullTokenizer.
set -euo pipefail
here=$(dirname "$0")
layout=$(mktemp --suffix .yaml)
trap 'rm -f "$layout"' EXIT

flags=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --vocab-size 128256
    --group-query-attention --num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --rotary-base 500000 --seq-length 8192 --max-position-embeddings 8192
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 --bf16
    --global-batch-size 128 --train-iters 10000 --log-interval 10 --log-throughput
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 500 --adam-beta2 0.95 --weight-decay 0.1 "$@"
)

# The search is deterministic, so every node makes the same layout.
megasp plan --cluster "$here/clusters/h100_a100.yaml" --output "$layout" --plans 1 "${flags[@]}"
torchrun --nnodes 3 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint "${MASTER_ADDR:?}:29500" --max-restarts 3 \
    "$here/../pretrain_gpt.py" --hetero-config "$layout" "${flags[@]}"
