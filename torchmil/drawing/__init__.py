"""Maps of terms as pictures."""
