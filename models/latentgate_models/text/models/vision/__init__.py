"""Images in prompts, for any of transformers' networks that can take them encoded."""
