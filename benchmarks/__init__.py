"""Speed, as ratios from interleaved runs. docs/performance.md has the figures and the method."""
