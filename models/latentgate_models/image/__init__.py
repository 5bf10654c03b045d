"""Image diffusion: schedules, samplers, guidance, model families and the engine that runs them."""
