"""From audio sources to predictions: sources → chunking → batching → segmentation → outputs."""
