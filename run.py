"""The command line: `python run.py decoding=beam_hf`. Installed, the same program is `decodelab`."""

from decodelab.experiments.cli import main

if __name__ == "__main__":
    main()
