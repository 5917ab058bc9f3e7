"""One operation a file. Operations return values and never print."""
