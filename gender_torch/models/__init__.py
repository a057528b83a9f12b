"""Classifiers that map tensors to tensors, with their configuration and file format."""
