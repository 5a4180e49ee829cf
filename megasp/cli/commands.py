"""The commands. Each is the function `run` of the module `megasp.cli.NAME`."""

COMMANDS = {
    "train": "train a model; run it under torchrun for several ranks",
    "preprocess": "turn text into Megatron's .bin and .idx",
    "merge": "join finished .bin and .idx datasets into one",
    "tokenizer": "train a SentencePiece model",
    "convert": "convert a checkpoint from or to Hugging Face or Megatron",
    "generate": "sample text from a checkpoint",
    "plan": "choose a layout for a cluster",
    "profile": "measure a device for the planner",
    "benchmark": "measure speed and memory; run it under torchrun",
    "benchmark-io": "measure preprocessing, indexing, conversion and saves",
}
