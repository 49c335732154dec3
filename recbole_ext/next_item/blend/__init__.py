"""A trained model's scores, joined with those of counts, the trend and text after training."""
