"""Random training batches for the encoder and the speech detector."""
