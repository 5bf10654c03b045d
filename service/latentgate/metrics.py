"""What the metrics of gateways and workers share."""

# From a token on a GPU to an image on a CPU.
SECONDS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
