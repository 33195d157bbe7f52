"""Decoding strategies, one file each. They use the public protocol and nothing else of the engine."""
