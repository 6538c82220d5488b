"""Learners: bags and their terms in, probabilities per bag and scores per instance out."""
