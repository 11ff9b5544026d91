"""Average precision, model comparison, validation splits, thresholds and correction costs."""
