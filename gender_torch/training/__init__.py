"""Training runs. Lightning is imported nowhere else, and only the `train` command imports this package."""
