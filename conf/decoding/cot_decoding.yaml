_target_: decodelab.CoTDecoding
k: 10
pattern: '(?:(?<![\w)])-)?\d+(?:[.,]\d+)*'  # its last match is the answer
vote: false  # true: paths with the same answer add up their confidences
