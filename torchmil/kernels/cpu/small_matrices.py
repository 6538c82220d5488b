"""Nothing is compiled here: on a CPU the references already run in LAPACK."""
