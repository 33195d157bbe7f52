_target_: decodelab.PowerSampling
alpha: 4.0
moves: 10  # after each block
block_size: 192
