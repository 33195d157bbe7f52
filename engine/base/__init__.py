"""Argument checks, errors, copies to the device and CUDA graphs."""
