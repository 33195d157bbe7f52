defaults:
  - greedy@base
  - _self_

_target_: decodelab.PhraseBan
phrases: [delve, tapestry, a testament to, once upon a time]
file: null  # more of them: a .txt file with one on each line, or a .json array
stride: 8  # tokens between two looks at the text
max_backtracks: 1000  # in a row that get no further
