# Llama 3 8B from random weights, with no layout: for `megasp plan`, --auto-layout and --dry-run.
num_layers: 32
hidden_size: 4096
ffn_hidden_size: 14336
num_attention_heads: 32
group_query_attention: true
num_query_groups: 8
swiglu: true
normalization: RMSNorm
position_embedding_type: rope
rotary_base: 500000
max_position_embeddings: 8192
disable_bias_linear: true
untie_embeddings_and_output_weights: true
hidden_dropout: 0
attention_dropout: 0

# Generated tokens need no files. To train in earnest, put your data and tokenizer in place of these three lines.
mock_data: true
tokenizer_type: NullTokenizer
vocab_size: 128256

seq_length: 8192
micro_batch_size: 1
global_batch_size: 128
train_iters: 10000
bf16: true
lr: 3e-4
lr_decay_style: cosine
lr_warmup_iters: 500
adam_beta2: 0.95
weight_decay: 0.1
log_interval: 10
log_throughput: true
