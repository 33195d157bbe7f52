path: null  # a text, JSON, JSON Lines, CSV, TSV or Parquet file; null: the twelve example prompts
format: null  # text, jsonl, json, csv, tsv or parquet; null: by the file's suffix
field: null  # the field of a record that holds the prompt; null: prompt, or the one obvious candidate
limit: null  # read only so many prompts
template: null  # such as "translate English to German: {prompt}"
messages: null  # a file of chat messages that go before each prompt
references: null  # the fields that hold them or, for a text file, the parallel files
image: null  # the field, or fields, with the paths of a prompt's images
audio: null  # the field with the path of its audio
options: null  # columns that set a request's options, as in {max_new_tokens: limit}; null: those named after one
dataset: null  # in place of path: a Hugging Face data set, or the _target_ of a function that returns records
subset: null
split: null
