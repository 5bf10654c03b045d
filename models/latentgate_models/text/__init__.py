"""Text generation. `load` builds an `engine`, whose step is: schedule, run a model, sample."""
