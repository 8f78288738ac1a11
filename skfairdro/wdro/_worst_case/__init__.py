"""From attacks and bounds on single rows to brackets on the whole distribution."""
