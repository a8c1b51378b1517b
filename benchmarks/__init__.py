"""The experiments behind docs/results. Start one from the repository's root, as in

    python -m benchmarks.label_skew.run --quick

Each folder holds an experiment's study files, its script `run.py`, and the `results.json` that the script
writes. `python -m benchmarks.tables` then writes the pages' tables from those files.
"""
