"""The commands of `python -m helpers`. `bench` and `record` stand with what they measure."""
