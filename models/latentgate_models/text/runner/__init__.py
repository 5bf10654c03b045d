"""Model runners: they execute a scheduled step on a device, and sample from its logits."""
