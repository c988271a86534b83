"""Text in, batches out. `batches.Data` is what each of the other modules returns."""
