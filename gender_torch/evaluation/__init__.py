"""Metrics of recognizers, speaking time and ICA bases, and the papers' published results."""
