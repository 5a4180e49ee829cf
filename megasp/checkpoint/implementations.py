"""A checkpoint for the other implementation of its model: megasp's blocks, or the layers of `transformers`."""


def with_implementation(checkpoint, impl):
    if impl != "auto":
        raise NotImplementedError
    return checkpoint
