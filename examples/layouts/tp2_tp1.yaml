# Three ranks: two share the first stage's layers, and one runs the second stage alone.
# With no `layers`, they are balanced by cost.
stages:
  - {tp: 2}
  - {tp: 1}
