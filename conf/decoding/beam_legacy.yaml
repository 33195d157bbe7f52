_target_: decodelab.BeamLegacy
num_beams: 4
num_return_sequences: 1
