_target_: decodelab.BeamHF
num_beams: 4
length_penalty: 1.0
early_stopping: false  # true, false or never
num_return_sequences: 1
