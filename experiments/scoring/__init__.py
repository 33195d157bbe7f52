"""Scoring stored runs, and comparing them in tables and plots."""
