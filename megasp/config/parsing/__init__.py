"""Turns a command line, and a run file's keys, into sections.

`flags.py` makes a command's flags from sections, and `train_flags.py` those of `megasp train`. `synonyms.py` translates
other trainers' flags, and `megatron_flags.py` lists those that set nothing here. `flag_values.py` reads a run file's
keys as flags, and `train_help.py` writes the help.
"""
