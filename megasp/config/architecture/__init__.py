"""Declares the parts of `ModelConfig` for single features: attention, experts, unlike layers and prediction."""
