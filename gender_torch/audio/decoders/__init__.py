"""Decoders from an open file to blocks of samples. Importing `ffmpeg` or `bitstreams` loads PyAV."""
