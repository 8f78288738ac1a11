"""What a model's fairness verdict promises to an audit, or why it promises nothing."""
