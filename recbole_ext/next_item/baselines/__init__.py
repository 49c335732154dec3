"""Models that count in place of learning by gradient, alone or blended with a trained model."""
