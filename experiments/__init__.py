"""Tests of common advice on the input layer, one script for each question; see docs/findings.md."""
