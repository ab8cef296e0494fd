"""Tests of the installed package and its documentation."""
