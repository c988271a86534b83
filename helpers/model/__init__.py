"""The course's GPT, and generating text from it. Its blocks come from `engines`."""
