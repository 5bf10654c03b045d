"""The HTTP half: OpenAI's API in front, the broker behind. It loads no model."""
