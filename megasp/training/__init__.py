"""From flags to a trained model.

trainer         start here: the loop, with its saves, validations and callbacks
job             all that is worked out before the ranks meet, from `start` (the checkpoint), `model_flags`,
                `run_data` and `run_length`
rendezvous      the processes find each other and take their ranks
evaluator       one rank's model, for forward passes
engine          the same with gradients and the optimizer: one training step
batches         from samples to a rank's tensors
report          the log and the metrics
verify          `--verify`
"""
