"""Many runs: sampling, tiling, the scan and recording. Nothing here knows an algorithm by name."""
