"""The Hydra configs. This file makes them findable as pkg://decodelab.conf."""
