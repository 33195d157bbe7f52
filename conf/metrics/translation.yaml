defaults:
  - basic
  - _self_

bleu:
  _target_: decodelab.experiments.metrics.Bleu
  tokenize: null  # null: sacrebleu's for the language, which is 13a for most
  trg_lang: null  # null: told from the references
  lowercase: false
chrf: {_target_: decodelab.experiments.metrics.ChrF, word_order: 0}  # 2 is chrF++
