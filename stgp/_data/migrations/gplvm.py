"""Migrations of the stored fit."""

STEPS = ()
