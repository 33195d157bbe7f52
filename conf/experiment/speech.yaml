# @package _global_
experiment:
  name: speech

model:
  name: openai/whisper-tiny

speech:
  clips: 20  # at most; espeak-ng speaks them
  num_beams: 5
  max_new_tokens: 64
  repeats: 3  # each side's time is the median of so many calls
