# A Llama of 110 million parameters, from random weights, on 10 billion tokens. docs/guides/pretrain.md explains it.
num_layers: 12
hidden_size: 768
num_attention_heads: 12
swiglu: true
normalization: RMSNorm
position_embedding_type: rope
max_position_embeddings: 2048
disable_bias_linear: true
hidden_dropout: 0
attention_dropout: 0

tokenizer_type: SentencePieceTokenizer
tokenizer_model: data/tokenizer.model
data_path: [0.8, data/web_text_document, 0.2, data/code_text_document]
split: 99,1,0
seq_length: 2048

micro_batch_size: 8
global_batch_size: 256
train_iters: 20000
bf16: true
adam_beta2: 0.95
weight_decay: 0.1

# Warm up, hold the rate, and cool down over the last fifth.
lr: 1e-3
lr_decay_style: WSD
lr_warmup_iters: 1000
lr_wsd_decay_iters: 4000
lr_wsd_decay_style: linear

# With one folder for both, the same command starts the run and resumes it.
save: runs/base
load: runs/base
async_save: true
save_interval: 1000
save_retain_interval: 4000
