"""One module for each recorded result. Its `measure()` returns plain data."""
