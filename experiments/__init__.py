"""The command line and its experiments. Only this package imports Hydra."""
