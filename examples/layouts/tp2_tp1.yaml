# Three ranks: two share the first stage's layers, and one runs the second stage alone.
# With no `layers`, they are split as the simulator finds fastest.
stages:
  - {tp: 2}
  - {tp: 1}
