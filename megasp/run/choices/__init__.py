"""Chooses the flags that a run with --model is not given. docs/reference/run-files.md lists the rules.

steps     makes the choices in their order, for `prepare_job`
sizes     measures the data
recipe    chooses what the run computes, from the model and the data, and keeps that for a resume
hardware  describes the devices of all nodes
devices   chooses what depends on those: the precision, the micro-batch and the layout
"""
