#!/usr/bin/env bash
# Llama 2 7B on one node of eight GPUs, in stages of tp 4, 2 and 2. Arguments are further flags: give data and a
# tokenizer, or --mock-data --tokenizer-type NullTokenizer --vocab-size 32000.
set -euo pipefail
here=$(dirname "$0")

torchrun --standalone --nproc-per-node 8 "$here/../pretrain_gpt.py" \
    --hetero-config "$here/layouts/llama2_7b_tp4_2_2.yaml" --sequence-parallel --bf16 \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 --num-attention-heads 32 \
    --seq-length 4096 --max-position-embeddings 4096 --position-embedding-type rope --swiglu --normalization RMSNorm \
    --disable-bias-linear --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 1 --global-batch-size 256 --train-iters 10000 --log-interval 10 --log-throughput \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 500 --adam-beta2 0.95 --weight-decay 0.1 "$@"
