"""Train a SentencePiece model. The same as `megasp tokenizer`."""

from megasp.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main("tokenizer"))
