# One process.
