# @package _global_
experiment:
  name: harness

harness:  # these are lm-evaluation-harness's own arguments
  tasks: null  # a task, a group or a list of them
  include_path: null  # a folder with tasks of your own
  num_fewshot: null  # null: the task's own
  limit: null  # documents of each task
  apply_chat_template: false
  chat_template_args: null  # such as '+harness.chat_template_args.enable_thinking=false'
  system_instruction: null
  gen_kwargs: null  # such as '+harness.gen_kwargs.max_gen_toks=512'
  max_length: null
  confirm_run_unsafe_code: false  # true: allow tasks that run the model's code, as humaneval does
