"""What a run gives back: results, their summaries, charts and pages."""
