# A node with two ranks and a node with one. Both are CPUs, so each names its type with a flag.
devices:
  big: {kind: cpu}
  small: {kind: cpu}
stages:
  - {device: big, tp: 2}
  - {device: small}
