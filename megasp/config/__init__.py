"""Declares every option once, as a field of a frozen and validated section.

`flags.py` makes a command's flags from sections, and `train_flags.py` those of `megasp train`. `synonyms.py` translates
other trainers' flags, and `megatron_flags.py` lists those that set nothing here. `files/` has the schemas of files.
`flag_values.py` reads a run file's keys as flags, `train_help.py` writes the help, and `settings.py` sets fields.
"""
