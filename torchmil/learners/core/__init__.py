"""What the learners share: their contract, saved state, scaling, training loops and algorithms."""
