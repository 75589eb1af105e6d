"""What every layer uses: arrays, argument checks, keys and printed summaries."""
