"""Logit processors and stop rules, built in and the user's own."""
