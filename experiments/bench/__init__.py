"""Timing the engine against its peers."""
