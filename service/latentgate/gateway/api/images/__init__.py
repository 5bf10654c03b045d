"""`/v1/images`: generations, edits and their files."""
