defaults:
  - smollm2
  - _self_

name: openai/whisper-tiny  # it needs data.audio
