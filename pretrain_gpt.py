"""Train a GPT or Llama model: `torchrun --nproc-per-node N pretrain_gpt.py FLAGS`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("train"))
