"""The parts of the HTML report: what it shows of each input, its results, and where its pictures go."""
