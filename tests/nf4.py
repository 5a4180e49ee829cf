"""NF4 by bitsandbytes, which is the tests' reference."""

import torch
import torch.nn.functional as F

QLORA = "--lora-rank 3 --lora-alpha 5 --quantize-base nf4"


def rounded(weight):
    """The values of bitsandbytes. Zeros fill the last block, since it compiles a kernel for odd sizes."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    blocks = F.pad(weight.flatten().float(), (0, -weight.numel() % 64)).view(-1, 64)
    values = dequantize_4bit(*quantize_4bit(blocks, blocksize=64, quant_type="nf4"))
    return values.flatten()[: weight.numel()].view(weight.shape).to(weight.dtype)


def round_layers(model):
    """Round the linears and the experts of a `transformers` model's layers, in place."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if any(part.isdecimal() for part in name.split(".")) and weight.ndim > 1 and "lora_" not in name:
                if model.config.model_type == "gpt2":
                    weight.copy_(rounded(weight.T).T)
                elif not name.endswith("gate.weight"):  # A router.
                    weight.copy_(rounded(weight))
    return model
