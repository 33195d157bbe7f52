"""Between text and tokens: chat templates, incremental decoding, and the spelling of continuations."""
