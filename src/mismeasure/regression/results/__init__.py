"""What a fit gives back: summaries, predictions, plots and exports."""
