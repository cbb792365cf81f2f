"""From raw scores to normalized scores, log-likelihood ratios and decisions."""
