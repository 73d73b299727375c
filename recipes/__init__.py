"""The recipes that come with trainkit. They use its public names only, so any of them can be copied."""
