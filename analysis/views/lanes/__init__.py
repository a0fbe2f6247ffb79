"""What every picture of a timeline shares."""
