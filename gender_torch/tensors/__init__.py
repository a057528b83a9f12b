"""Packing, precision and device selection, shared by the tensor modules. Needs only torch."""
