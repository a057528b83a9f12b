"""One reader for each corpus layout. All of them yield `Utterance` records."""
