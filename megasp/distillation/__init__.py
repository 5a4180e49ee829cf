"""Stores a teacher's top log-probabilities, and gives them to a student with its samples.

`mpu/distillation.py` has the arithmetic, and `training/teacher_pass.py` the loop that fills a folder.
"""
