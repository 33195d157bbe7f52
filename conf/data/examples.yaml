path: null  # a text or JSON Lines file; null: the twelve example prompts
field: null  # the field of a record that holds the prompt; null: prompt, or the one obvious candidate
limit: null  # read only so many prompts
