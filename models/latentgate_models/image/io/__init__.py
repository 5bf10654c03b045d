"""From requests and uploads to tensors, and from tensors to image files."""
