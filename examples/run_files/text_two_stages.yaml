# Train every weight on a text file, on three ranks: a stage of tp 2, and then a stage of tp 1.
# megasp train examples/run_files/text_two_stages.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data_path: book.txt
train_epochs: 0.5
lr: 1e-4
save: runs/book
sequence_parallel: true
stages:
  - tp: 2
  - tp: 1
