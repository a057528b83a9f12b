"""The uses of ICA bases that Lee and Jang propose: speech coding and speaker identification."""
