defaults:
  - _self_
  - decoding: beam_hf
  - model: smollm2
  - data: examples
  - metrics: basic
  - wandb: default
  - experiment: decode
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

generation:
  max_new_tokens: 32
  min_new_tokens: 0
  eos_token_id: null  # null: the model's own; []: none
  ignore_eos: false
  stop_strings: null  # null leaves each of these off
  stop_token_ids: null
  repetition_penalty: null
  frequency_penalty: null
  presence_penalty: null
  no_repeat_ngram_size: null
  bad_words: null
  bad_words_ids: null  # null: those that the model ships; []: none
  bad_words_scope: null  # all, or output
  sequence_bias: null
  suppress_tokens: null  # as with bad_words_ids, here and on the next line
  begin_suppress_tokens: null
  chat_template_kwargs: {}  # such as generation.chat_template_kwargs.enable_thinking=false
  continue_final_message: null  # null: just when the last message is the assistant's
  add_special_tokens: null  # null: the tokenizer's rule, but never a second BOS
  skip_special_tokens: true
  truncate_prompt: null  # left or right: drop that end of a prompt that is too long
  language: null  # for Whisper; null: detected for each clip
  task: null  # transcribe, or translate
  logprobs: null  # details of each token, with so many alternatives
  logprobs_of: null  # raw, or processed
  logits_processor: null  # your own: a _target_ with its arguments, or a list of those
  stopping_criteria: null
  trace: null  # true: store each prompt's search, and draw the first ones in the report
  defaults: none  # or model: apply the settings that the model ships with

engine:
  cache_tokens: null  # null: sized to the work
  block_size: 16
  reuse: true  # of common prefixes, among prompts and jobs
  backend: paged  # or reference: any causal model, with transformers' own cache; or cache_free

parity:
  limit: auto  # prompts checked against HF: a number or all; auto is 16, and 0 in a sweep

shard:  # of the prompts, take every count-th from index on; a multirun merges its shards
  index: 0
  count: 1

resume:
  across_releases: false  # true: finish a run that another release of decodelab or transformers began

seed: 0
output_dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}

hydra:
  output_subdir: null  # metrics.json holds the config
  callbacks:
    sweep:
      _target_: decodelab.experiments.sweep.Begin
  job:
    name: decodelab
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
