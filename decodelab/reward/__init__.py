"""Classifiers as scorers, for strategies and programs."""
