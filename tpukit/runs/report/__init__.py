"""What a person reads about a model: report.html, and the model card."""
