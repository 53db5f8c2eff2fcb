"""Results on disk: a folder of pieces that is safe to interrupt, extend and share between processes."""
