"""From sampled tokens to events: detokenizing, stop strings, grammars, tools and reasoning."""
