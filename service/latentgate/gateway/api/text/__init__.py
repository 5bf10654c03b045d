"""What the text endpoints share."""
