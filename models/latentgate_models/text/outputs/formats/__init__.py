"""How a model writes its reasoning and its tool calls, learned from its chat template."""
