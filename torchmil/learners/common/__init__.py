"""What the learners share: their base, their state, scaling, training loops and algorithms."""
