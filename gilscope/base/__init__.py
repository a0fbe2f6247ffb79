"""What every other package may use: errors, and safe ways to write files."""
