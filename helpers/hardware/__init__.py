"""What this machine can run (`machine`), and the one choice of what will run (`choice`)."""
