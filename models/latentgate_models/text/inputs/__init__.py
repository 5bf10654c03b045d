"""From a request to token ids: the tokenizer, the chat template and the input processor."""
