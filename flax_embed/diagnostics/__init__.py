"""Checks of a model, a corpus and a run, and the page that shows them."""
