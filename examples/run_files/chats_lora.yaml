# megasp train examples/run_files/chats_lora.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
sft: true
data_path: chats.jsonl
lora_rank: 16
save: runs/mine
