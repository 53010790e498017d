"""What a step can reach: record it, and put it back."""
