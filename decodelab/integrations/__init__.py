"""Other people's tools. Each module needs its own optional extra."""
