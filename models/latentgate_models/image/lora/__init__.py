"""LoRA adapters. The base weights never change: an adapter adds its term beside each layer."""
