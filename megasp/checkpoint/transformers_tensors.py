"""Hugging Face folders in and out, for a model that runs on the layers of `transformers`."""


def transformers_model(config, tensors, folder):
    raise NotImplementedError


def stored_streams(model, source):
    raise NotImplementedError
