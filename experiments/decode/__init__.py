"""The default experiment: decoding a data set into a run folder."""
