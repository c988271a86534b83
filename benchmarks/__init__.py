"""The tools that write `helpers/recorded/` and the docs' tables. They are not installed."""
